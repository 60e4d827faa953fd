"""All SQL: definitions, their history, the ledger, and migrations."""
