"""The learner as a service: a forecast at every tick, and a new market at every period."""
