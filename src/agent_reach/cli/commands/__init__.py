"""One module per group of commands; each has a `register(app)` and imports what is heavy only when run."""
