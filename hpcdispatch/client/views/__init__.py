"""Showing a run: status, rows, the report, and progress."""
