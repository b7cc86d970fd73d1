"""`BoostingConfig`: every option and every rule of the booster, and their automatic values."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._boosting.keywords import naming_our_keywords, refuse_peers_keywords
from jaxfit._data.arrays import as_flag, as_numbers, as_scalar, as_size
from jaxfit._data.bins import MAX_BINS, as_categorical
from jaxfit._data.checks import FINITE, NON_NEGATIVE_FINITE, Range, require
from jaxfit._data.precision import Data, float_dtype
from jaxfit._kernels import TreeCapacity
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit._status import describe
from jaxfit._trees.options import as_capacity, as_interactions
from jaxfit.losses import Loss

_Function = TypeVar("_Function", bound=Callable[..., object])
_SHARE = Range(lambda share: (share > 0) & (share <= 1), "in (0, 1]")
_NON_NEGATIVE = Range(lambda n: n >= 0, "0 or more")
_FRACTION = Range(lambda share: (share >= 0) & (share <= 1), "in [0, 1]")


def _count_of(things: str) -> Range:
    return Range(lambda n: (n >= 1) & (n % 1 == 0), f"a whole number of {things}, from 1")


def _number(allowed: Range, *, by_output: bool = False) -> Any:
    """A field that is a leaf of the pytree. If `by_output`, each output may have its own value."""
    return dataclasses.field(default=None, metadata={"range": allowed, "by_output": by_output})


def _rule(allowed: Range, automatic: float) -> Any:
    """The strength of a rule. None stands for `automatic`, or for 0 in the textbook form."""
    return dataclasses.field(default=None, metadata={"range": allowed, "automatic": automatic})


class BoostingConfig(Pytree):
    """Every option and rule of the booster. An immutable pytree.

    None means automatic unless a field says otherwise, and `model.config` shows what was chosen.
    The numbers are float leaves, so `vmap` and `grad` reach them and a new value compiles nothing.
    The sizes, lists and flags are static.

    The textbook form is `line_search="tree", l2=0`. There the automatic value of every rule from
    `scale_widening` to `total_correction` is 0, which turns it off. A fitted config has those
    filled in already, so start the textbook form from a new one.

    Below, `W` is the weight of a leaf, and the scale is the residuals' robust standard deviation.
    An output is *on the target's scale* if its loss is least where it equals the target, as in
    Huber's. Log-odds and logarithms are on a *link scale*. A *spread* is an output on a link scale
    beside one on the target's, such as the second of `Normal` or `StudentT`. A *typical row* has
    the mean `sample_weight`.

    Attributes:
        n_trees: the number of rounds, beyond those of `init`. Automatically 100.
        learning_rate: the share of each step that is taken, in (0, 1]: one number, or one for each
            output. Automatically 0.1.
        max_depth: from 1, for stumps, to 16. Automatically 6. With `max_leaves` it may be larger,
            and there is no automatic limit.
        max_leaves: grow each tree leaf by leaf, the best gain first, up to this many leaves, from
            2 to 65,536. None grows it level by level.
        line_search: `"leaf"` finds a step for each leaf, and `"tree"` one for the whole tree.
        min_leaf_weight: the least weight of a leaf. Automatically 20 rows, or a tenth of a smaller
            table, so that outliers seldom hold the majority of a leaf by chance.
        min_leaf_unit: `"weight"` measures `min_leaf_weight` in the units of `sample_weight`.
            `"rows"` counts rows whatever they weigh, as the automatic value does.
        l2: the penalty on the leaves' steps: one number, or one for each output. On the target's
            scale a leaf's step ends once the sum of its rows' gradients has fallen to `l2/(W + l2)`
            of its first value, which for squared loss shrinks the step by `W/(W + l2)`. On a link
            scale the leaf's loss gains the ridge term `l2 * c * step**2 / 2`, where `c` is the
            geometric mean of the average row's curvature at the start and now. In a joint step, `c`
            is that of the leaf's and the table's mean curvature matrices, and an output's `l2`
            beyond the least one holds back that output alone. Automatically 3 on the target's
            scale. On a link scale and in joint steps it is `100,000 / rows`, kept between 5 and 25,
            and ten times that for a spread. In a user's `Distribution` any parameter may be a
            spread, so the factor in joint steps is `sqrt(10)` for each.
        l2_unit: `"weight"` measures `l2` in the units of `sample_weight`. `"rows"` measures it in
            the weight of a typical row, as the automatic value does.
        max_bins: bins per column, from 3 to 256, counting the one for missing values.
        categorical: the indices of the columns that hold category codes, whole numbers from 0.
        monotone: for each column, 1 if predictions must not fall as it rises, -1 if they must
            not rise, or 0. None sets no constraint, or keeps those of `init`. With `K` such lists,
            each constrains its own raw output.
        interactions: lists of column indices. The columns that one branch splits on must all lie
            in one list, so a column in no list is split on only alone, and `[]` gives an additive
            model. None sets no limit. It does not carry over from `init`.
        subsample: each row's chance of being used in a round. Automatically 1.
        colsample: the share of the columns that each tree may split on. Automatically 1.
        patience: stop once this many rounds have not improved on the best for the validation
            rows, and keep the best. None never stops early.
        seed: a whole number below 2**64 that decides every random choice. Automatically 0, or
            that of `init`. The `key` argument of a fit takes its place, and may be traced.
        vector_leaves: whether a round grows one tree, whose leaves hold all `K` outputs, in place
            of a tree for each. It is grown on a random projection of the gradients, so a fit needs
            more rounds, and each is cheaper. If the outputs interact, each leaf takes a *joint
            step*: Newton's, by the loss's `K x K` curvature, with a line search for its length.
            Automatically true for those, under `line_search="leaf"`. A user's outputs interact if
            one's gradient depends on another, unless they are the logits of classes, one of them is
            on the target's scale, or there are over 32. Of the rules from `scale_widening` to
            `balance_precision`, the vector leaves of `Softmax` and `Logistic` use `newton_weights`
            alone. Joint steps add `gain_jitter` and `side_damping`.
        oblivious: whether all nodes of a level share one split, as in CatBoost. Such trees suit
            smooth targets. They take no `max_leaves`, `interactions` or very sparse table.
            Automatically false.
        first_depth: the depth of the first trees, so that main effects are learned before
            interactions can fit the noise. Round `t` has the depth
            `first_depth + floor(t * learning_rate / 5)`, up to `max_depth`. None starts at that.
        cuts_per_tree: about how many places each tree may cut a numeric column at, evenly spaced
            from a random start. The best of a few cuts fits less noise than the best of all, and
            trees that cut in different places add up to a smooth curve. None offers every cut.
        linear_start: whether the trees go on from a ridge fit of the same loss to the numeric
            columns, in place of a constant. Steps follow a straight line badly, and end with the
            training rows. A slope is measured per quarter of its column's *bulk*, which is the
            range from its 2% quantile to its 98%. Its penalty is `(l2 + p**2 / rows) * c *
            slope**2 / 2`, for `p` such columns and the mean curvature `c`. Each column, and then
            the sum of their terms, is clipped at half its bulk beyond that bulk. It takes no
            `interactions`, and up to 512 columns. Automatically false. With `init`, it is that of
            `init`.
        blend: whether the model is the mean of two that take turns at the rounds, so that their
            errors partly cancel. The first has any `linear_start` and `oblivious` trees, and the
            second has neither. Each steps at twice the `learning_rate`, up to 1, so the mean
            learns at that rate. Automatically false.
        blend_leaf_weight: the `min_leaf_weight` of a blend's second model. None gives it the
            first's.
        scale_widening: with an estimated threshold, as in `Huber()`, a row's scale grows by this
            share of `recent_step - 3 * scale`, so that a steep group is not taken for outliers.
            `recent_step` is the longest step that the row's leaves have lately taken. The rows of
            a leaf share their mean scale. Automatically 2/3.
        leaf_guard: a leaf follows its majority, and among thousands of leaves some hold a majority
            of outliers by chance. So a leaf that would move by over 5 of its scales gains this many
            imaginary rows that are already fitted, and moves only while its rows outvote them. If
            a share `s` of the labels is bad, their chance of doing so is at most
            `(s / (1 - s))**leaf_guard` in a leaf of any size. Automatically 15, and never over a
            sixth of the table. It applies on the target's scale, to a loss that clips residuals.
        kink_width: for a loss with a kink, such as `Quantile`, a row's gradient fades to zero
            within this many scales of its target. Rows that are already fitted can then be told
            from distant ones. Automatically 0.03.
        standard_errors: on a link scale, a leaf stops once its summed gradient is within this many
            standard errors of zero. That holds back leaves of mixed rows, which noise makes. It
            does not apply to a spread. Automatically 1.
        gain_jitter: under `standard_errors` or joint steps, each tree multiplies each column's
            gains by `exp(u)`, for `u` uniform within this distance of 0, so that the trees do not
            all lean on the same few columns. Automatically 1.2.
        side_damping: the joint steps of a tree's leaves differ most in one direction among the
            outputs, such as a mean. In the other directions they are divided by up to
            `1 + side_damping`. A spread would otherwise outrun its mean: it would narrow around
            the rows that are fitted already, and the others would count for little. In a very
            short fit it stays too wide. Automatically 9.
        total_correction: for a loss that predicts the mean, each tree ends with a shift of all its
            leaves that closes this share of the gap between the weighted totals of the predictions
            and of the targets. Automatically 1.
        newton_weights: whether a tree on a link scale weighs each row by its curvature plus `c/10`,
            as Newton's method would. Automatically true for `line_search="leaf"`.
        noise_scaling: whether `l2` and `standard_errors` shrink, on a link scale, for rows that say
            more than a label does. Counts near 1,000 place their logarithm to within 3%. Both are
            multiplied by the variance of `gradient / mean(curvature)` within the tree's leaves, if
            that is below 1. It does not apply to classes, to a spread or to rows that interact.
            Automatically true for `line_search="leaf"`.
        balance_precision: whether a mean beside a spread, as in `Normal`, is fitted to each row's
            loss over its precision. Rows that the mean misses would otherwise get a wide spread,
            weigh little and stay missed. Automatically true for a loss of several outputs.
        retry_stalled_trees: whether a tree that stops short is grown again on slightly perturbed
            gradients. In a balanced design, such as an exclusive or, no first split gains by
            itself. Automatically true beyond depth 1.
        last_rounds: for each output, the last round in which it gets a tree, counting those of
            `init`, or infinity. With it `tune_boosting` stops a noisy target before a clean one.
            None gives every output all the rounds.
        calibration: a constant to add to each raw output of a new model, with which
            `tune_boosting` makes quantiles and spreads hold for new rows. It suits only the loss
            that it was found for. None adds nothing.
    """

    _: dataclasses.KW_ONLY
    n_trees: int | None = static(default=None)
    learning_rate: ArrayLike | None = _number(_SHARE, by_output=True)
    max_depth: int | None = static(default=None)
    max_leaves: int | None = static(default=None)
    line_search: Literal["leaf", "tree"] = static(default="leaf")
    min_leaf_weight: ArrayLike | None = _number(NON_NEGATIVE_FINITE)
    min_leaf_unit: Literal["weight", "rows"] = static(default="weight")
    l2: ArrayLike | None = _number(NON_NEGATIVE_FINITE, by_output=True)
    l2_unit: Literal["weight", "rows"] = static(default="weight")
    max_bins: int = static(default=MAX_BINS)
    categorical: Sequence[int] = static(default=())
    monotone: Sequence[int] | Sequence[Sequence[int]] | None = static(default=None)
    interactions: Sequence[Sequence[int]] | None = static(default=None)
    subsample: ArrayLike | None = _number(_SHARE)
    colsample: ArrayLike | None = _number(_SHARE)
    patience: ArrayLike | None = _number(_count_of("rounds"))
    seed: int | None = static(default=None)

    vector_leaves: bool | None = static(default=None)
    oblivious: bool | None = static(default=None)
    first_depth: ArrayLike | None = _number(_count_of("levels"))
    cuts_per_tree: ArrayLike | None = _number(_count_of("cuts"))
    linear_start: bool | None = static(default=None)
    blend: bool | None = static(default=None)
    blend_leaf_weight: ArrayLike | None = _number(NON_NEGATIVE_FINITE)

    scale_widening: ArrayLike | None = _rule(_FRACTION, 2 / 3)
    leaf_guard: ArrayLike | None = _rule(NON_NEGATIVE_FINITE, 15)
    kink_width: ArrayLike | None = _rule(NON_NEGATIVE_FINITE, 0.03)
    standard_errors: ArrayLike | None = _rule(NON_NEGATIVE_FINITE, 1)
    gain_jitter: ArrayLike | None = _rule(Range(lambda u: (u >= 0) & (u <= 10), "in [0, 10]"), 1.2)
    side_damping: ArrayLike | None = _rule(NON_NEGATIVE_FINITE, 9)
    total_correction: ArrayLike | None = _rule(_FRACTION, 1)
    newton_weights: bool | None = static(default=None)
    noise_scaling: bool | None = static(default=None)
    balance_precision: bool | None = static(default=None)
    retry_stalled_trees: bool | None = static(default=None)
    last_rounds: ArrayLike | None = _number(_NON_NEGATIVE, by_output=True)
    calibration: ArrayLike | None = _number(FINITE, by_output=True)

    def __post_init__(self) -> None:
        fields = vars(self)
        for name, field in _NUMBERS.items():
            if fields[name] is not None:
                fields[name] = _as_floats(fields[name], name, field.metadata["range"])
        for name, choices in _CHOICES.items():
            if not isinstance(fields[name], str) or fields[name] not in choices:
                first, second = choices
                raise ValueError(f"{name} must be {first!r} or {second!r}, not {fields[name]!r}.")
        for name in _FLAGS:
            if fields[name] is not None:
                fields[name] = as_flag(fields[name], name)
        for name in ("categorical", "monotone", "interactions"):
            fields[name] = _as_tuples(fields[name], name)
        if is_traced(self.seed):
            raise TypeError("seed cannot be traced. Pass key= to the fit in its place.")
        as_capacity(self.max_depth, self.max_leaves)
        fields["max_bins"] = as_size(self.max_bins, "max_bins", 3, MAX_BINS)
        for name, most in _OPTIONAL_SIZES.items():
            if fields[name] is not None:
                fields[name] = as_size(fields[name], name, 0, most)
        if self.oblivious and (self.max_leaves is not None or self.interactions is not None):
            raise ValueError(
                "oblivious trees take no max_leaves and no interactions. Pass oblivious=False."
            )
        if self.linear_start and self.interactions is not None:
            raise ValueError(
                "A linear_start clips the sum of all its terms, which interactions would forbid. "
                "Fit with linear_start=False, from the first round on."
            )

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        changed = {
            name: value
            for name, value in vars(self).items()
            if _comparable(value) != _comparable(FIELDS[name].default)
        }
        return describe("BoostingConfig", **changed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoostingConfig) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[object, ...]:
        return tuple(_comparable(getattr(self, name)) for name in FIELDS)

    @property
    def _numbers(self) -> dict[str, Array]:
        """The numeric fields that have a value, by name."""
        return {name: vars(self)[name] for name in _NUMBERS if vars(self)[name] is not None}

    @property
    def _n_columns(self) -> int:
        """For a resolved config, whose `monotone` has an entry for each column."""
        return self._signs.shape[1]

    @property
    def _signs(self) -> np.ndarray:
        """`monotone` as `(K, p)`, or as `(1, p)` if all outputs share it."""
        return np.atleast_2d(np.array(self.monotone or (), np.int32))

    @property
    def _top_rate(self) -> Any:
        """The largest `learning_rate` of any output, for a config that has one."""
        rate: Any = self.learning_rate
        return rate.max() if np.ndim(rate) else rate

    @property
    def _tree_capacity(self) -> TreeCapacity:
        return as_capacity(self.max_depth, self.max_leaves)[0]

    def _is_valid(self) -> Array:
        """Whether every number, which a transform may have hidden from the host, is in range."""
        checks = (_NUMBERS[name].metadata["range"].holds(v) for name, v in self._numbers.items())
        return jnp.array([jnp.all(check) for check in checks]).all()

    def _for_reading(self) -> Self:
        """As a user sees it, with each concrete scalar as the shortest float that rounds to it."""
        scalars = {
            name: float(str(np.asarray(value)))
            for name, value in self._numbers.items()
            if not is_traced(value) and np.ndim(value) == 0
        }
        # No constraint is shown as None, so that the config suits a table of other columns too.
        return self._replace(**scalars, monotone=self.monotone if self._signs.any() else None)


BoostingConfig.__init__ = naming_our_keywords(BoostingConfig.__init__)  # type: ignore[method-assign]
FIELDS = {field.name: field for field in dataclasses.fields(BoostingConfig)}
_NUMBERS = {name: field for name, field in FIELDS.items() if "range" in field.metadata}
_CHOICES = {"line_search": ("leaf", "tree")} | dict.fromkeys(
    ("min_leaf_unit", "l2_unit"), ("weight", "rows")
)
_FLAGS = [name for name, field in FIELDS.items() if field.type == bool | None]
_OPTIONAL_SIZES = dict.fromkeys(("n_trees", "max_depth", "max_leaves"), 2**31 - 2)
_OPTIONAL_SIZES["seed"] = 2**64 - 1


def _as_floats(value: object, name: str, allowed: Range) -> float | Data:
    """A checked number. An array is let through, since `vmap` may map over it."""
    array = as_numbers(value, name)
    require(array, name, allowed)
    if is_traced(array):
        return array
    # Python's floats start no backend, and take the precision of the fit.
    return np.array(array, np.float64) if array.ndim else float(array)


def _as_tuples(value: Any, name: str) -> Any:
    """Nested lists as tuples, which can be hashed. A fit checks their entries."""
    if is_traced(value):
        raise TypeError(f"{name} decides a code path, so it cannot be traced. Close over it.")
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | dict):
        return tuple(_as_tuples(item, name) for item in value)
    return value


def _comparable(value: object) -> object:
    if is_traced(value):
        return id(value)
    if isinstance(value, np.ndarray | Array):
        return (value.shape, *value.ravel().tolist()) if value.ndim else value.item()
    return value


def as_config(
    config: object, changes: dict[str, Any], owner: Callable[..., object]
) -> BoostingConfig:
    """The `config` argument of `owner`, overridden by the keywords that it does not name itself."""
    if not isinstance(config, BoostingConfig | None):
        raise TypeError(f"config must be a jaxfit.BoostingConfig, not {config!r}.")
    if unknown := [name for name in changes if name not in FIELDS]:
        known = [*FIELDS, *inspect.signature(owner).parameters]
        refuse_peers_keywords(unknown, known, owner.__name__, is_estimator=False)
        raise TypeError(f"{owner.__name__}() got an unexpected keyword argument {unknown[0]!r}.")
    return (config or BoostingConfig()).replace(**changes)


def listing_fields(function: _Function) -> _Function:
    """Show the config's fields in the signature of `function`, in place of its `**fields`."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    fields = inspect.signature(BoostingConfig).parameters.values()
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *fields])
    return function


def resolve(config: BoostingConfig, n_columns: int, loss: Loss) -> BoostingConfig:
    """`config` checked against a table and a loss, with numbers of the working dtype.

    All automatic values are filled in, except `min_leaf_weight` and `l2`, which depend on the rows.
    """
    if config.calibration is not None and not loss.needs_calibration:
        raise ValueError(
            f"The config's calibration was found for another loss, since {loss!r} needs none. Pass "
            "calibration=None."
        )
    given = {"learning_rate": 0.1, "subsample": 1.0, "colsample": 1.0} | config._numbers
    numbers = {name: _for_fit(value, name, loss) for name, value in given.items()}
    is_textbook: Any = False
    if config.line_search == "tree" and config.l2 is not None:
        is_textbook = (numbers["l2"] == 0).all()
    for name, field in _NUMBERS.items():
        if name not in numbers and "automatic" in field.metadata:
            strength = field.metadata["automatic"] * (1 - is_textbook)
            numbers[name] = as_scalar(strength, name, field.metadata["range"])

    max_depth = as_capacity(config.max_depth, config.max_leaves)[1]
    automatic = {
        "n_trees": 100,
        "vector_leaves": loss.outputs_interact and config.line_search == "leaf",
        "oblivious": False,
        "linear_start": False,
        "blend": False,
        "newton_weights": config.line_search == "leaf",
        "noise_scaling": config.line_search == "leaf",
        "balance_precision": loss.n_outputs > 1,
        "retry_stalled_trees": max_depth > 1,
    }
    categorical = as_categorical(config.categorical, n_columns)
    monotone = _as_monotone(config.monotone, n_columns, categorical, loss)
    if loss.n_outputs == 1:
        config = config._replace(vector_leaves=False)
    return config._replace(
        **numbers,
        **{name: value for name, value in automatic.items() if getattr(config, name) is None},
        max_depth=max_depth,
        categorical=categorical,
        monotone=monotone,
        interactions=as_interactions(config.interactions, n_columns),
    )


def _for_fit(value: Any, name: str, loss: Loss) -> Data:
    """A number in the one dtype and shape that a fit takes it in, whatever form it came in."""
    field, shape = _NUMBERS[name], loss.output_shape
    # One rate for all outputs stays one number, which spares the joint steps some work.
    is_shared = name == "learning_rate" and np.ndim(value) == 0
    if is_shared or not (field.metadata.get("by_output") and shape):
        return as_scalar(value, name, field.metadata["range"])
    if np.shape(value) not in ((), shape):
        raise ValueError(
            f"{name} must be one number, or one for each of the {shape[0]} outputs, not an array "
            f"of shape {np.shape(value)}."
        )
    return (jnp if is_traced(value) else np).full(shape, value, float_dtype())


def _as_monotone(monotone: Any, n_columns: int, categorical: tuple[int, ...], loss: Loss) -> Any:
    """A tuple of -1, 0 or 1 for each column, or such a tuple for each output."""
    if monotone is None:
        return (0,) * n_columns
    signs = np.atleast_1d(np.asarray(monotone, object))
    shapes = (n_columns,), (*loss.output_shape, n_columns)
    if signs.shape not in shapes or not all(sign in (-1, 0, 1) for sign in signs.flat):
        each = f", or such a list for each of the {loss.n_outputs} outputs" * len(loss.output_shape)
        raise ValueError(
            f"monotone must hold -1, 0 or 1 for each of the {n_columns} columns{each}, not "
            f"{monotone!r}."
        )
    signs = signs.astype(int)
    if signs.ndim == 1 and signs.any() and not loss.rises_with_each_output:
        raise ValueError(
            f"monotone cannot be kept with {loss!r}, which has several outputs. To constrain the "
            "raw outputs, pass a list for each."
        )
    if unordered := [index for index in categorical if signs[..., index].any()]:
        raise ValueError(f"monotone must be 0 for the categorical columns {unordered}.")
    return _as_tuples(signs, "monotone")


def automatic_leaf_rows(n_rows: ArrayLike, is_on_target_scale: ArrayLike = True) -> Data:
    """The automatic `min_leaf_weight`, in rows, for a tree that sees `n_rows`.

    A leaf follows its majority, so it must be too large for outliers to fill by chance. A small
    table cannot afford 20 rows, but one row alone could lead its leaf anywhere, unless the ridge
    of a link scale holds it.
    """
    xp = jnp if isinstance(n_rows, jax.Array) else np
    return xp.clip(
        xp.divide(n_rows, 10), xp.where(xp.less(n_rows, 4), 1, 1 + is_on_target_scale), 20
    )


def automatic_l2(
    n_rows: Array, is_on_link_scale: ArrayLike, is_spread: Array | np.ndarray
) -> Array:
    """The automatic `l2` of each of `(K,)` outputs, in the weight of a typical row.

    `is_spread` is 1 for an output that is a spread, 0 for another, and 1/2 if that is unknown.
    """
    # Small tables of classes or counts overfit first. A spread is learned from training
    # residuals, which overfitting shrinks.
    l2 = jnp.clip(1e5 / n_rows, 5, 25)
    return jnp.where(is_on_link_scale, l2 * (10**is_spread).astype(l2.dtype), 3)


def seed_words(seed: int) -> np.ndarray:
    """The `(2,)` data of the random key that `BoostingConfig.seed` stands for."""
    return np.array(divmod(seed, 2**32), np.uint32)


def seed_of(words: Data) -> int | None:
    """The inverse of `seed_words`, or None for a traced key or a batch of keys."""
    if is_traced(words) or words.ndim > 1:
        return None
    high, low = np.asarray(words).tolist()
    return high * 2**32 + low
