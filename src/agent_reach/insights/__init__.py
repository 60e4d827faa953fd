"""What the ledger and the catalog say about how well tools serve their callers."""
