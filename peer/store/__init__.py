"""What a peer keeps on disk: the ledger and its draws."""
