"""Running the kernels' reference, to compare the other implementations with it."""

from jaxfit._kernels.platforms import reference_of


def plain_jax():
    """A context in which only the reference is traced, with any platform's methods that are set."""
    return reference_of(reference_of.value or "any")
