"""A running peer: its server, its jobs, and its owner's calls to it."""
