"""Gradient boosting. To follow a fit, read `fit`, `start`, `round` and `driver`."""
