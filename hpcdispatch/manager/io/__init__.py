"""The manager's I/O: scheduler commands, the engine's head, and the channels to nodes."""
