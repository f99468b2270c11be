"""Which sources, voters and statements can be trusted?"""
