"""Decisions about tasks: when one may start, where it runs, and whether it is retried."""
