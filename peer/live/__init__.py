"""The live market: new rows as they come, and a forecast at every tick."""
