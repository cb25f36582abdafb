"""Shell commands: filling placeholders, reading a line's words, and running the program."""
