"""Parameters from files and from the command line."""
