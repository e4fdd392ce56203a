"""A program that a function of the user's calls: its items, its recorded calls, its graphs."""
