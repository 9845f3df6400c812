"""The rules of the protocol: identity, signatures, offers, deals and receipts. No I/O."""
