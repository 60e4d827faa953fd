"""Agents: presence, assignment, leases and delivery."""
