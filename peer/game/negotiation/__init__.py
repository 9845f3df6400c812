"""The Stackelberg game over price and privacy."""
