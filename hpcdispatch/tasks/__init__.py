"""What a task is: its key, its code, its values, and grids of parameters."""
