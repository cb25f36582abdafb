"""Deciding whether a stored result may be reused."""
