"""What a transform is: the public pair of functions, and the stage behind each of ours."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from optx._late_faults import LateFaults, is_window
from optx._numerics import all_of, keep, rescaled
from optx._trees import Path, Tree, drop


class GradientTransformation(NamedTuple):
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

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Tree, Any]]


class Transform(Protocol):
    """Anything with `init` and `update`: ours, optax's or a user's."""

    @property
    def init(self) -> Callable[..., Any]: ...
    @property
    def update(self) -> Callable[..., Any]: ...


class EmptyState(NamedTuple):
    """The state of a stage that remembers nothing."""


class Flow(NamedTuple):
    """Updates on their way between stages, standing for `factor * tree`.

    The factor stays apart so that unscaling and clipping cost no pass over the tree. Only they
    may set it, so it is never negative, and norms can be taken of the tree and multiplied by it.
    """

    tree: Tree
    factor: jax.Array | None = None
    norm: jax.Array | None = None  # Of `factor * tree`, while it is known.
    live: jax.Array | None = None  # Where false, `tree` is meaningless and the updates are -0.0.

    def values(self) -> Tree:
        """The tree with its factor applied, in float32 or wider."""
        return jax.tree.map(lambda x: rescaled(x, self.factor, None), self.tree)

    def settle(self, ok: jax.Array | None = None) -> Tree:
        """The finished updates: `values()`, or -0.0 unless the flow is live and `ok`."""
        live = all_of(ok, self.live)
        return jax.tree.map(lambda x: rescaled(x, self.factor, live), self.tree)

    def multiplied(self, rate: jax.Array) -> "Flow":
        """The flow times a number of any sign and size, which is applied now and not kept apart."""
        return Flow(Flow(self.values(), rate).values())

    def times(self, factor: jax.Array) -> "Flow":
        """Fold in a clip's factor, which is in [0, 1]."""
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
    """What a stage knows of the step. Its trees hold None at leaves that are not its business."""

    params: Tree | None  # The values to compute with: master weights, where there are any.
    given: Tree  # For labels and masks: the parameters as passed, or else the gradients.
    extra: Mapping[str, Any]
    frozen: frozenset[Path]
    ok: jax.Array | None = None  # Where false, state must keep its bits. None outside a chain.
    late: LateFaults | None = None  # None outside a chain.
    # After a trial run for late faults: what each stage that `runs_once` returned, in order.
    trial_results: Iterator[tuple[Flow, Any]] | None = None
    later: tuple[tuple[str, Any], ...] = ()  # The name and state of each stage that follows.

    def require_params(self, call: str) -> Tree:
        if self.params is None:
            raise ValueError(
                f"{call}: this stage reads the parameters, but got params=None. "
                "Call tx.update(grads, state, params)."
            )
        return self.params


class Scaler(Protocol):
    """A loss scale. The guard runs it, since it acts before the verdict and moves on a skip."""

    def init(self) -> Any: ...
    def unscale(self, grads: Tree, state: Any) -> Flow: ...
    def advance(self, state: Any, ok: jax.Array, overflowed: jax.Array) -> Any: ...


class Stage:
    """One of our transforms, as its holder sees it.

    A stage is told the verdict and keeps its own state on a bad step, by selecting the new state
    first and computing its update from what it selected. XLA then updates every buffer in place,
    where a select over the finished step would hold old and new state side by side.

    Holders learn all they need from the attributes below, never from a stage's type.
    """

    name: str  # The public call, for errors.
    state_type: type = EmptyState
    children: tuple["Stage", ...] = ()
    guards: bool = False  # Whether holding this stage makes a transform skip bad steps.
    checks_updates: bool = False
    reads_blocks: bool = False  # Whether it reduces each gradient over its `Blocks`.
    runs_once: bool = False  # Whether it may cost too much, or do too much, to run twice in a step.
    needs_half: bool = False  # Whether it does nothing if it is given widened parameters.
    checked_extras: tuple[str, ...] = ()  # The extra arguments that the guard checks for it.
    scaler: Scaler | None = None
    final: str | None = None  # Why no stage may follow this one, and what to do instead.
    exchanges: bool = False  # Whether it turns each worker's own gradient into a shared one.
    axis_name: str | None = None  # Across which axis it does so. None for a single worker.

    def init(self, params: Tree) -> Any:
        return EmptyState()

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        raise NotImplementedError

    def frozen(self, params: Tree) -> frozenset[Path]:
        """The leaves that have no gradient."""
        return frozenset().union(*(child.frozen(params) for child in self.children))

    def batch_weight(self, extra: Mapping[str, Any]) -> jax.Array | None:
        """The weight that this stage gives the micro-batch, for the guard to check, if any."""
        return None

    def flatten(self) -> tuple["Stage", ...]:
        """The stages that run in a row here, with chains and master weights opened up."""
        return (self,)

    def walk(self) -> Iterator["Stage"]:
        """This stage and every stage that it holds."""
        yield self
        for child in self.children:
            yield from child.walk()

    def across_workers(self) -> "Stage | None":
        """The stage here that exchanges gradients across an axis."""
        return next((held for held in self.walk() if held.axis_name is not None), None)

    def run(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        """`step`, under the rules that hold for every stage."""
        if self.runs_once and ctx.trial_results is not None:
            out, new = next(ctx.trial_results)
            return out, keep(ctx.ok, new, state)
        late = ctx.late
        seen_before = late and late.seen
        out, new = self.step(flow, state, ctx)
        if out.tree is not flow.tree:
            out = out.zeroed(ctx.frozen)
        if late and late.checks_updates:
            late.check(drop(out.values(), ctx.frozen), all_of(ctx.ok, out.live))
        if late and late.possible and self._holds_window(state):
            late.blame(seen_before, new, state)
        if late and self.runs_once:
            late.results.append((out, new))
        return out, new

    def _holds_window(self, state: Any) -> bool:
        """Whether this stage accumulates micro-batches itself, or wraps one that does unseen."""
        nodes = [state] if self.children else jax.tree.leaves(state, is_window)
        return any(map(is_window, nodes))


def refuse_loss_scale(call: str, inner: Stage) -> None:
    """For a holder that a loss scale cannot work in."""
    if any(stage.scaler for stage in inner.walk()):
        raise ValueError(
            f"{call}: a loss scale cannot go inside {call}, since it must see every gradient of "
            f"every step. Put it before: chain(loss_scale, {call}(...))."
        )
