"""Servers that speak the OpenAI API: chat completions, and embeddings for search."""
