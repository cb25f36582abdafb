"""Submitting: from a user's calls to journal records."""
