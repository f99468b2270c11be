"""How accurate is the result, and which labels can go unchecked?"""
