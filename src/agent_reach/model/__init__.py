"""Frozen values, wire shapes and the one error type. No I/O."""
