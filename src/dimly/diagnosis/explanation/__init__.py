"""What sets the classes apart, and what are the remaining rows about?"""
