"""The kernels: the loops over a table's bytes, each written in plain JAX, in C++ and in CUDA.

`interface.py` and `algebra.py` state what each computes, and `choice.py` picks an implementation:
from `reference/`, from `cpu/` by way of `native.py`, or from `gpu/`. No kernel knows a loss.

A kernel has no derivatives unless its docstring says so. Under `vmap`, a native kernel takes the
whole batch in one call. On a mesh, each result covers the rows of all the devices.
"""

from jaxfit._kernels.algebra import (
    combine_columns,
    combine_rows,
    factorise,
    gram,
    invert,
    maximum,
    minimise_quadratic,
    row_lengths,
    step_from_factor,
    weighted_sum,
)
from jaxfit._kernels.centring import centre_columns
from jaxfit._kernels.choice import (
    Kernels,
    cuda_faults,
    is_native,
    kernels,
    settings,
    skips_padding,
    warn_if_not_built,
)
from jaxfit._kernels.host_forest import HostForest
from jaxfit._kernels.interface import (
    bin_edges,
    bin_values,
    grow_tree,
    predict,
    predict_values,
    segment_sum,
    select_median,
    shap_values,
)
from jaxfit._kernels.platforms import by_platform, default_device, portable
from jaxfit._kernels.reference.algebra import dot, norm
from jaxfit._kernels.tables import (
    NORMAL_MAD,
    Bins,
    ColumnBins,
    Compact,
    Constraints,
    Features,
    Grown,
    InverseGramFactor,
    Pattern,
    RowBins,
    SparseBins,
    Splits,
    Thinning,
    TreeCapacity,
    computed_once,
    flush_subnormals,
    n_words,
    rounding_level,
    sum_coefficients,
    with_unlisted_missing,
)
