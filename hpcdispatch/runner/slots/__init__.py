"""Slots: the processes that run the user's code, and the runner's control of them."""
