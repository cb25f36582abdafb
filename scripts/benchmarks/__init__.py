"""What scripts/benchmark runs. docs/reference/performance.md has its figures and its method."""
