"""Identity, signatures and transport."""
