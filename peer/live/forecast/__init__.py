"""A live market's models and forecasts. No I/O."""
