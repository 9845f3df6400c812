"""Carrying signed messages over gRPC, with mutual TLS."""
