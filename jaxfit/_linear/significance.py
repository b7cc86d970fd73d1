"""Student's and Fisher's distributions, for intervals and tests.

Concrete numbers go to SciPy, which works in float64 and compiles nothing. Traced ones go to JAX.
The degrees of freedom of a variance may be infinite, which gives the normal and chi-squared.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from jaxfit._data.precision import Data
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced


def least_share(dtype: np.dtype) -> float:
    """A variance under this share of the terms that add up to it has not two right digits left."""
    return 100 * float(np.finfo(dtype).eps)


def critical_value(level: Data, dof: Data) -> Data:
    """The `t` with `P(|T| <= t) = level` under Student's distribution."""
    if is_traced((level, dof)):
        return student_quantile(jnp.asarray(level), jnp.asarray(dof))
    # SciPy takes a while to import.
    from scipy.special import stdtrit

    return -stdtrit(np.asarray(dof, np.float64), (1 - np.asarray(level, np.float64)) / 2)


def f_tail(statistic: Data, n_restrictions: Data | int, dof: Data) -> Data:
    """`P(F > statistic)` under Fisher's distribution. With one restriction, `F` is `T**2`."""
    if is_traced((statistic, n_restrictions, dof)):
        return _f_tail(*map(jnp.asarray, (statistic, n_restrictions, dof)))
    from scipy.special import chdtrc, fdtrc

    chi_squared = chdtrc(n_restrictions, n_restrictions * statistic)
    return np.where(np.isinf(np.asarray(dof)), chi_squared, fdtrc(n_restrictions, dof, statistic))[
        ()
    ]


@program()
def _f_tail(statistic: Array, n_restrictions: Array, dof: Array) -> Array:
    q, dof = lax.stop_gradient((jnp.asarray(n_restrictions, statistic.dtype), dof))
    # `betainc` loses digits in proportion to `dof`. So for many, the statistic is brought to a
    # chi-squared by Bartlett's correction and the next term of Box's (1949) series, whose error
    # falls as the fourth power of `q / dof`.
    many = jnp.maximum(jnp.finfo(statistic.dtype).eps ** -0.2 * 10, 10 * q)
    large, small = jnp.clip(dof, many, 1e18), jnp.minimum(dof, many)
    size = large + q / 2 - 1
    bartlett = size * jnp.log1p(q * statistic / large)
    chi_squared = bartlett * (1 - (q - 2) / size * (q + 2 + bartlett) / size / 24)
    exact = special.betainc(small / 2, q / 2, small / (small + q * statistic))
    return jnp.where(dof > many, special.gammaincc(q / 2, chi_squared / 2), exact)


def student_quantile(level: Array, dof: Array) -> Array:
    """`critical_value` in JAX."""
    z = -special.ndtri((1 - level) / 2)
    # Fisher's series, from Abramowitz and Stegun 26.7.5, takes over where `betainc` loses digits.
    terms = (1, 1), (5, 16, 3), (3, 19, 17, -15), (79, 776, 1482, -1920, -945)
    series = z + sum(
        z * jnp.polyval(jnp.array(term, z.dtype), z * z) / divisor / dof**power
        for power, (term, divisor) in enumerate(zip(terms, (4, 96, 384, 92160), strict=True), 1)
    )
    small_dof, tail = lax.stop_gradient((jnp.minimum(dof, 100), 1 - level))

    def bisect(i: Array, log_t: Array) -> Array:
        beyond = special.betainc(small_dof / 2, 0.5, small_dof / (small_dof + jnp.exp(2 * log_t)))
        return log_t + jnp.where(beyond > tail, 20, -20) * jnp.exp2(-i.astype(z.dtype))

    exact = jnp.exp(lax.fori_loop(0, 50, bisect, jnp.zeros_like(series)))
    return jnp.where(dof < 100, exact, series)
