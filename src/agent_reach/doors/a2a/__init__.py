"""The A2A door: each agent as an A2A server."""
