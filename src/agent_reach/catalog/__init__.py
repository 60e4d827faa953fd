"""Definitions: how they change, and the precompiled snapshot that each node serves from."""
