"""One module per workload. Each has a `run()` that prints its table."""
