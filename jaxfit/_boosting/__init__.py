"""Gradient boosting. `fit` is the host shell, `loop` the jitted core, and the rest its stages."""
