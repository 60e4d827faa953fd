"""Outbound protocols. Each implements `contract.py` and is found through an entry point."""
