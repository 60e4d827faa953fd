"""Live state: the store contract, its embedded and Redis forms, and the calls in flight."""
