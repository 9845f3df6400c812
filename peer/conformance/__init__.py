"""Trying a seller against docs/protocol.md."""
