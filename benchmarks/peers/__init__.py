"""The programs that workloads start: peers in their best set-ups, and our own callers and workers."""
