"""The CUDA kernels, and the Python that decides which are launched, in what order and on what.

`kernels.cu` and the headers are compiled to `kernels.ptx` by `build.py`. `launch.py` makes one
launch a JAX operation. `passes.py`, `grower.py` and `levels.py` build from those launches the same
functions as `reference/` has, and `check.py` tries each before its first use.
"""
