"""Sparse tables in linear fits, in memory proportional to their entries."""
