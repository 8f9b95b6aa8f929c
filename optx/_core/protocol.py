"""What a transform is: the public pair of functions, and the stage behind each of ours.

A stage is a transform as the other transforms see it. A wrapper is a stage that holds other stages.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.checks import Rate
from optx._base.numerics import all_of, keep, rescaled, scalar_dtype
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, drop
from optx._core.foreign.trial import Trial, bounded
from optx._exchange.shards import Shards
from optx._exchange.workers import Workers


class _Pair(NamedTuple):
    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Tree, Any]]


class GradientTransformation(_Pair):
    """A pure optimizer transform, with the protocol of optax.

    Build one from two functions to make a stage of your own. Inside a `chain` it sees unscaled
    gradients and parameters in float32 or wider, and its state is rolled back on a bad step.

    Attributes:
        init: `init(params) -> state`.
        update: `update(updates, state, params=None, **extra) -> (updates, state)`.

    Examples:
        >>> def update(updates, state, params=None, **extra):
        ...     return jax.tree.map(jnp.sign, updates), state
        >>> tx = optx.chain(optx.GradientTransformation(lambda params: (), update), optx.sgd(0.5))
        >>> grads = jnp.array([3.0, -2.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-0.5, 0.5]
    """

    __slots__ = ()

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The class that `isinstance` also asks for, which derives from optax's if that is loaded.

        optax's wrappers pass extra arguments only to an instance of its class for those.
        """
        if (optax := sys.modules.get("optax")) is None:
            return type(self)
        takes_extras = len(parameters := inspect.signature(self.update).parameters) > 3 or any(
            p.kind is p.VAR_KEYWORD for p in parameters.values()
        )
        name = "GradientTransformation" + "ExtraArgs" * takes_extras
        return _joined(type(self), getattr(optax, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self)


@functools.cache
def _joined(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {})


class Transform(Protocol):
    """Anything with `init` and `update`: ours, optax's or a user's."""

    @property
    def init(self) -> Callable[..., Any]: ...
    @property
    def update(self) -> Callable[..., Any]: ...


@state_class()
class EmptyState(NamedTuple):
    """The state of a stage that remembers nothing."""


class Flow(NamedTuple):
    """The updates on their way from one stage to the next. They stand for `factor * tree`.

    The factor is kept apart so that unscaling and clipping cost no pass over the tree. Only those
    may set it, so it is never negative, and the norm of the updates is that of the tree times it.
    """

    tree: Tree
    factor: jax.Array | None = None
    norm: jax.Array | None = None  # Known for as long as these are the gradients as they came.
    live: jax.Array | None = None  # If false, `tree` is meaningless and the updates are -0.0.

    def values(self) -> Tree:
        """The tree with its factor applied, in float32 or wider."""
        return self._replace(live=None).materialize()

    def materialize(self) -> Tree:
        """The finished updates, which are `values()` if the flow is live and -0.0 otherwise."""
        factor = xla.computed_once(self.factor, len(jax.tree.leaves(self.tree)))
        return jax.tree.map(lambda x: rescaled(x, factor, self.live), self.tree)

    def multiplied(self, number: jax.Array, setting: Rate, ctx: "Context") -> "Flow":
        """The flow times `number`, the present value of a rate or a factor. It is applied now.

        The guard's forecast would miss a momentum that was gathered while the setting was far
        lower. So under a guard, the product with a setting that may change is kept finite.
        """
        product = Flow(self.values(), number).values()
        is_foreseen = ctx.ok is None or isinstance(setting, float)
        return Flow(product if is_foreseen else jax.tree.map(bounded, product))

    def shrunk(self, factor: jax.Array) -> "Flow":
        """The flow times a factor in [0, 1], such as a clip's, which joins the pending factor."""
        if self.factor is not None:
            factor = factor * self.factor.astype(factor.dtype)
        return Flow(self.tree, factor)

    def zeroed(self, paths: frozenset[Path]) -> "Flow":
        """The same flow with no update for the leaves at `paths`."""
        if not paths:
            return self
        zero = lambda path, x: -jnp.zeros_like(x) if path in paths else x
        return self._replace(tree=jax.tree.map_with_path(zero, self.tree))


class Context(NamedTuple):
    """What a stage knows of the step. Its trees hold None at leaves that other stages handle."""

    params: Tree | None  # The values to compute with, which are the master weights if any exist.
    given: Tree  # What labels and masks see: the parameters as passed, or else the gradients.
    extra: Mapping[str, Any]
    frozen: frozenset[Path]
    ok: jax.Array | None = None  # If false, the state must keep its bits. None outside a chain.
    is_seldom: bool = False  # Whether `ok` is false on most calls, as it is inside `accumulate`.
    trial: Trial | None = None  # None unless this run is the trial.
    replays: Iterator["Step"] = iter(())  # In the run after a trial, what `once` has left for it.
    claimed: frozenset[str] = frozenset()  # The extra arguments that stages of ours read.
    weight: jax.Array | None = None  # Without a `batch_weight`, that of the window around a stage.
    later: tuple[str, ...] = ()  # The name of each stage that follows.
    workers: Workers = Workers()  # Those whose gradients still differ here. Known inside a chain.
    shards: Shards = Shards()  # Those that the leaves are split over, in a user's `shard_map`.
    # The guard's norm of the gradients, and the vector of the leaves' norms. All workers agree.
    grad_norms: tuple[jax.Array, jax.Array] | None = None

    def anywhere(self, flags: jax.Array) -> jax.Array:
        """Whether each flag is true on any worker or shard. All of them get the same answer."""
        return self.workers.any(self.shards.any(flags))

    def require_params(self, call: str) -> Tree:
        if self.params is None:
            raise ValueError(
                f"{call}: this stage reads the parameters, but got params=None. "
                "Call tx.update(grads, state, params)."
            )
        return self.params

    def once(
        self, first: Callable[[], tuple[tuple[Flow, Any], "Step | None"]], flow: Flow, state: Any
    ) -> tuple[Flow, Any]:
        """Step a stage that must not simply be called again after a trial.

        `first()` returns its result, and a step that repeats it for the final verdict. With None
        for that step, the result is held in memory instead.
        """
        if replay := next(self.replays, None):
            return replay(flow, state, self)
        (out, new), replay = first()
        if self.trial:
            held = lambda _, state, ctx: (out, keep(ctx.ok, new, state))
            self.trial.replays.append(replay or held)
        return out, new


Step = Callable[[Flow, Any, Context], tuple[Flow, Any]]


class Passes(enum.Enum):
    """Which gradients a wrapper passes on to each stage that it holds."""

    ALL = enum.auto()  # Its stages run in a row, on every leaf and on every step.
    SOME_STEPS = enum.auto()
    SOME_LEAVES = enum.auto()


class Applies(enum.IntEnum):
    """What a stage does to turn gradients into an update. The values ascend in strength."""

    NOTHING = 0
    FACTOR = 1  # It multiplies by a number that is known to be positive.
    UNKNOWN = 2  # It may be the learning rate, as any other factor or another library's stage may.
    RATE = 3  # It is a learning rate.
    OPTIMIZER = 4  # It is a whole optimizer of ours, so its result is the update even unguarded.


class Placement(NamedTuple):
    """The facts about a stage that decide where it may stand. `placement` has the rules."""

    passes: Passes | None = None  # None for a stage that is no wrapper.
    applies: Applies = Applies.NOTHING
    decays: bool = False  # Whether it adds a multiple of the weights, for a later rate to subtract.
    follows_weights: bool = False  # Whether it must see the full weights, once for each update.
    last: str | None = None  # Why no stage may follow it, and what to do instead.
    unique: str | None = None  # What it provides, if its inner stages must not provide that too.
    observes: bool = False  # Whether it only takes notes, on which all workers agree.
    counts: bool = False  # Whether its state only counts steps, on which all workers agree.
    exchanges: bool = False  # Whether it turns each worker's own gradient into a shared one.
    axis_name: str | None = None  # The axis of those workers. None if there is a single worker.
    takes_norms: bool = False  # Whether it sums over a leaf, and so must know of any shards.
    # The axes of a `shard_map` that split the parameters. None if it does not say.
    shard_axes: tuple[str, ...] | None = None


class Stage:
    """One of our transforms. A subclass sets `name`, and writes `step` and usually `init`.

    A stage is told the verdict in `ctx.ok`, and keeps its own state on a bad step. It selects the
    new state first, and computes its update from what it selected. XLA then updates every buffer in
    place, whereas a select after the finished step would hold the old and new state side by side.
    """

    name: str  # The public call, for errors.
    state_type: type = EmptyState
    children: tuple["Stage", ...] = ()
    placement: Placement = Placement()
    reads: tuple[str, ...] = ()  # The names of the extra arguments that it reads.
    takes_any: bool = False  # Whether it may read others too.
    # Its arguments that may be JAX scalars or schedules, by name. A schedule reads `state.count`.
    settings: Mapping[str, Rate] = {}

    def named_extras(self) -> Iterable[str]:
        """The extra arguments that it asks for by name, and that `data_parallel` may supply."""
        return self.reads

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        """The first state. `frozen` has the leaves that any stage of the transform freezes."""
        return EmptyState()

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        raise NotImplementedError

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        """A bound on the updates, given one on the input and the `values` of `settings`.

        It is inf if the stage could overflow. See `forecast`.
        """
        return size

    def frozen(self, params: Tree) -> frozenset[Path]:
        """The leaves that this stage, or one that it holds, declares to have no gradient."""
        return frozenset().union(*(child.frozen(params) for child in self.children))

    def inner_states(self, state: Any) -> Iterable[tuple[str | None, "Stage", Any]]:
        """Each stage that this one holds, with the label of its group, if any, and its state."""
        return [(None, child, state.inner) for child in self.children[-1:]]

    def rate_after(self, rate: jax.Array | None, state: Any) -> jax.Array | None:
        """The learning rate of the last update after this stage itself, given that before it.

        It is None where no rate has been applied yet, or none is known.
        """
        return rate

    def walk(self) -> Iterator["Stage"]:
        """This stage and every stage that it holds, in the order in which they run."""
        yield self
        for child in self.children:
            yield from child.walk()

    def walk_with(self, state: Any) -> Iterator[tuple["Stage", Any]]:
        """As `walk`, with the state of each stage."""
        yield self, state
        for _, child, own in self.inner_states(state):
            yield from child.walk_with(own)

    def run(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        """`step`, under the rules that hold for every stage. Wrappers call this."""
        trial = ctx.trial
        if trial and not trial.left and not self.children:
            return flow, state  # No later stage is tried, so nothing would read this one's result.
        seen_before = trial and trial.seen
        out, new = self.step(flow, state, ctx)
        if out.tree is not flow.tree:
            out = out.zeroed(ctx.frozen)
        if trial and self in trial.stages:
            updates, live = drop(out.values(), ctx.frozen), all_of(ctx.ok, out.live)
            trial.check(updates, new, state, live, scalar_dtype(out.tree))
        if trial:
            trial.blame(seen_before, state, shows_children=bool(self.children))
        return out, new
