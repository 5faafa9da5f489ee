"""Reading other trainers' configs: one module a format, and a ledger of what became of each key."""
