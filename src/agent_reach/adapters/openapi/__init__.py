"""OpenAPI documents as sources: each operation becomes a tool."""
