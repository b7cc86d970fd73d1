"""Loading the library that `pip install` built, and registering its handlers with XLA."""

import ctypes
import functools
import sys
from importlib.resources import files
from pathlib import Path

import jax
from jax.extend.backend import backends

CURE = "Install a C++17 compiler, such as g++ or clang++, and then install jaxfit again."
UPGRADE = "Upgrade jaxfit, or go back to the JAX that it was installed with."
_ENTRY = ".visible .entry "
_CPU_TARGETS = (
    *("bin_edges", "bin_values", "select_median", "segment_sum", "grow_tree"),
    *("grow_symmetric", "histogram", "best_split", "partition", "predict"),
    *("combine_columns", "combine_rows", "gram", "row_lengths", "invert", "factorise"),
    *("grow_tree_of_rows", "grow_tree_of_entries", "predict_of_rows", "predict_of_entries"),
    *("minimise_quadratic", "maximum", "step_from_factor", "predict_values", "shap_values"),
)


@functools.cache
def load() -> ctypes.CDLL | str:
    """Load and register the native library, or give a sentence that says why it cannot be used."""
    # An editable install keeps what it built apart from the source.
    paths = (Path(folder, "libjaxfit.so") for folder in sys.modules["jaxfit._kernels"].__path__)
    path = next(filter(Path.exists, paths), None)
    if path is None:
        return f"The native kernels were not built with this install. {CURE}"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"The native kernels did not load ({error}). {CURE}"
    for name, module in ptx_modules().items():
        library.jaxfit_use_ptx(name.encode(), module.encode())
    handlers = [(name, name, "cpu") for name in _CPU_TARGETS]
    handlers += [("launch", "launch", "CUDA"), ("launch", "launch_without_stream", "cpu")]
    # The backends are started first. One that started later would refuse a handler only then, and
    # would fail to start at all.
    backends()
    try:
        for target, symbol, platform in handlers:
            handler = jax.ffi.pycapsule(getattr(library, f"jaxfit_{symbol}"))
            jax.ffi.register_ffi_target(f"jaxfit_{target}", handler, platform=platform)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"JAX {jax.__version__} refused the native kernels ({cause}). {UPGRADE}"
    return library


def ptx_modules() -> dict[str, str]:
    """The shipped PTX, cut into one module for each kernel.

    The driver compiles all of a module at once, so this spares it the kernels that are not used.
    """
    ptx = files("jaxfit._kernels.gpu").joinpath("kernels.ptx").read_text()
    header, *kernels = ptx.split(_ENTRY)
    return {kernel.partition("(")[0]: header + _ENTRY + kernel for kernel in kernels}
