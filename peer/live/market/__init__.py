"""A live learner's periods: negotiating, subscribing and paying."""
