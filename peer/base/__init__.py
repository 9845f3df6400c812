"""What every other package may use: errors, limits, money, time, text and files."""
