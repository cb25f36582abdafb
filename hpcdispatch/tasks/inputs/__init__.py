"""The files and variables that tasks read: tracking them, and checking whether they changed."""
