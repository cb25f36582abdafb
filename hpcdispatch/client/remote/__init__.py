"""A run on another machine. The client stays here, and `server` does its I/O there."""
