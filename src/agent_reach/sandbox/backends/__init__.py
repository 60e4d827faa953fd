"""The ways to isolate a process."""
