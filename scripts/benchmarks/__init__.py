"""What scripts/benchmark runs. docs/performance.md has its figures and its method."""
