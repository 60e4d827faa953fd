"""Tools that run code: Python functions, commands and folders, always in a sandbox."""
