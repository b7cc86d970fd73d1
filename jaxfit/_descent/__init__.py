"""Gradient descent on any pytree, and the Huber line trainer built on it."""
