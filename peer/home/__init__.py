"""What a peer keeps on disk: its settings, keys, ledger, deals and draws."""
