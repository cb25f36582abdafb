"""The user's code: what a function reaches, its fingerprint, and the modules saved with it."""
