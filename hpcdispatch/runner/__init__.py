"""The runner: one on each node of each job. Its slots run the user's code."""
