"""Local markets of real processes. Misbehaving sellers exist only here."""
