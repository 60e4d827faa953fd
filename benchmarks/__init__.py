"""Benchmarks. Run them with `python run.py bench [WORKLOAD ...]`; docs/benchmarks.md has the method."""
