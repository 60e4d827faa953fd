"""Inbound protocols. A door only translates to and from the pipeline."""
