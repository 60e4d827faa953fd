"""Scripts that run in interpreters of their own. They import only the standard library, and little of it."""
