"""Code generated from protos/peer/v1 by scripts/generate."""
