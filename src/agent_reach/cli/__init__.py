"""The `agent-reach` command."""
