"""Tools that are SQL statements."""
