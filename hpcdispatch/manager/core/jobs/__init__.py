"""Decisions about jobs: when to submit one, when it has ended, and when to give up."""
