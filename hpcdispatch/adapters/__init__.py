"""Other libraries' ways to run calls, on a Dispatcher. Each is imported only when it is used."""
