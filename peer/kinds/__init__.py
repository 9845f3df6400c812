"""The kinds of listing."""
