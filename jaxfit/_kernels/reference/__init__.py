"""Each kernel in plain JAX, which runs on any device.

This is the specification that the C++ and CUDA kernels are tested against, and what runs where they
cannot. `interface.py` and `algebra.py` in the package above say what each function computes.
"""
