import jax
import numpy as np
import pytest
from released import MODELS, opened


@pytest.mark.parametrize(
    "name",
    [
        "boosting",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("line", "linear", "normal", "cox", "boosting_float64", "boosting_custom")
        ),
    ],
)
@pytest.mark.parametrize("rows", ["n", "240"], ids=["any rows", "fixed rows"])
def test_an_exported_predict_gives_the_same_answers(name, rows):
    is_wide, _, (X,) = MODELS[name]
    model, X = opened(name), X.astype(np.float64 if is_wide else np.float32)
    if name == "boosting":
        # A value on a threshold goes left, here as in `predict`.
        X[:14, 0] = model._columns.edges[0, :14] + model._columns.centres[0]
    with jax.enable_x64(is_wide):
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(rows) + X.shape[1:], X.dtype)
        exported = jax.export.export(jax.jit(model.predict), platforms=["cpu", "cuda", "tpu"])(
            shape
        )
        served = jax.export.deserialize(exported.serialize())
        for table in [X, X[:7]] if rows == "n" else [X]:
            np.testing.assert_allclose(
                served.call(table), model.predict(table), rtol=1e-6, atol=1e-6
            )
