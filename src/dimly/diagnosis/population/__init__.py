"""What is true of all the rows together: class shares and regression coefficients?"""
