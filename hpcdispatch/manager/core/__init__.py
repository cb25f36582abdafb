"""The manager's decisions. Nothing here does I/O or reads a clock: see `step`."""
