"""The `dimly` command line: it parses flags, calls the library, and prints the results."""
