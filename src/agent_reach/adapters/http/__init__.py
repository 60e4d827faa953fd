"""Tools that are HTTP APIs."""
