"""Outside A2A agents, as sources."""
