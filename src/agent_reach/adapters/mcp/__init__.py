"""MCP servers as sources: over streamable HTTP, the older SSE transport, and stdio."""
