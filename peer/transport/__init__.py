"""Carrying signed messages over gRPC, with mutual TLS."""

import os

# gRPC's own log would print a line for each refused handshake. It reads this when first imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
