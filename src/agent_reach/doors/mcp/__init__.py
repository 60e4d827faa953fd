"""MCP over streamable HTTP, in the handshake revisions and 2026-07-28."""
