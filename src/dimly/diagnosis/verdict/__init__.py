"""What should the user be told, in plain words?"""
