"""Checking a hand-written gradient against autodiff and finite differences."""
