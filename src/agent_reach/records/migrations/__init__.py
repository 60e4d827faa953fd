"""Alembic migrations. Add one to `versions/` and name it in `schema.HEAD`."""
