"""`agent-reach demo`: four agents answer a question about a few documents, with no model behind them."""
