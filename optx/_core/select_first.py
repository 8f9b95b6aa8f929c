"""Rewrite a stage's traced program so that it chooses between its new and old state early.

To undo a finished step, the old and the new state must be in memory side by side. So each select is
moved to the equation that computes the new value, and the later equations read what was selected:

    as traced                          as rewritten
    m2 = b1 * m + (1 - b1) * g         m2 = where(ok, b1 * m + (1 - b1) * g, m)
    update = -rate * m2                update = -rate * m2
    m3 = where(ok, m2, m)

Nothing reads `m` after that, so XLA overwrites it in place. On a good step the results are the
same. On a bad step the updates differ, but those are thrown away.
"""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params, take_current_trace

from optx._base.jaxprs import AnyJaxpr, bind, opened, plain_call
from optx._base.numerics import keep, spoiled, varying_axes
from optx._base.trees import Tree, is_trainable

# A program with one of these costs too much to run twice.
_COSTLY = """
    dot_general ragged_dot_general conv_general_dilated fft sort top_k while scan rng_uniform
    pure_callback ffi_call pallas_call custom_linear_solve
    cholesky eig eigh lu qr schur svd triangular_solve
""".split()  # noqa: SIM905


class Verdict(NamedTuple):
    """How to choose between each new array of a state and the old one."""

    ok: jax.Array
    # The run after a trial may round otherwise than the trial, so that a root which was just real
    # there is NaN here. In that run an element that is not finite keeps its old value too.
    after_trial: bool = False

    def choose(self, new: Any, old: Any) -> Any:
        if old is None or new is old:
            return new
        is_checked = self.after_trial and is_trainable(old)
        return keep(self.ok & ~spoiled(new, old) if is_checked else self.ok, new, old)


class Program(NamedTuple):
    """The traced `update` of another library's stage, which returns the updates and the state."""

    jaxpr: AnyJaxpr
    structure: Any

    @classmethod
    def of(cls, update: Callable[..., Any], *args: Tree) -> "Program | None":
        """None if `update` cannot be traced apart from its caller, or gains nothing by it."""
        if not isinstance(lax.full((), 0), Tracer):
            return None  # Outside jit nothing is fused, and a stage may branch on values.
        traces = []

        def watched(*args: Tree) -> tuple[Tree, Tree]:
            with take_current_trace() as trace:
                traces.append(weakref.ref(trace))
            return update(*args)

        try:
            jaxpr, shapes = jax.make_jaxpr(watched, return_shape=True)(*args)
        except Exception:
            # A stage may need its caller's trace, as one does that sets an NNX variable. If it has
            # a real error, the plain call will raise that again.
            return None
        # A stage may keep a value for its caller to log, which would keep this trace alive. That
        # value must belong to the caller's trace, so the stage is called again there.
        if traces[0]():
            if jaxpr.effects:
                return None
            update(*args)  # XLA drops whatever nobody reads of this.
        return cls(jaxpr, jax.tree.structure(shapes))

    @property
    def is_repeatable(self) -> bool:
        """Whether it has no side effects, and costs little more than reading its inputs."""
        return not self.jaxpr.effects and _is_cheap(opened(self.jaxpr))

    def run(
        self, args: Tree, old: Tree = None, verdict: Verdict | None = None
    ) -> tuple[Tree, Tree]:
        """Its results. With `verdict`, each array of the state is chosen where it is computed."""
        olds = jax.tree.leaves(old) if verdict else []
        olds = [None] * (self.structure.num_leaves - len(olds)) + olds
        return self.structure.unflatten(_run(self.jaxpr, jax.tree.leaves(args), olds, verdict))


def _is_cheap(jaxpr: Jaxpr) -> bool:
    inner = (held for eqn in jaxpr.eqns for held in jaxprs_in_params(eqn.params))
    return all(e.primitive.name not in _COSTLY for e in jaxpr.eqns) and all(map(_is_cheap, inner))


def _run(closed: AnyJaxpr, inputs: Sequence[Any], olds: Sequence[Any], verdict: Any) -> list[Any]:
    """Evaluate a jaxpr. Each output with an old value in `olds` is selected where it is made."""
    jaxpr = opened(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
    choose = verdict.choose if verdict else lambda new, old: new

    # If one variable is several leaves of the state, it is selected early for the first of them.
    early = collections.defaultdict(lambda: None)
    for atom, old in zip(jaxpr.outvars, olds, strict=True):
        is_computed = not isinstance(atom, Literal) and atom not in values
        if is_computed and early[atom] is None and _keeps_type(verdict, atom.aval, old):
            early[atom] = old

    for eqn in jaxpr.eqns:
        operands, own = list(map(read, eqn.invars)), [early[var] for var in eqn.outvars]
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
        with origin, eqn.ctx.manager:
            if any(old is not None for old in own) and (body := plain_call(eqn)) is not None:
                results = _run(body, operands, own, verdict)
            else:
                results = list(map(choose, bind(eqn, operands), own))
        values.update(zip(eqn.outvars, results, strict=True))

    is_done = lambda atom, old: not isinstance(atom, Literal) and early[atom] is old
    return [
        read(atom) if is_done(atom, old) else choose(read(atom), old)
        for atom, old in zip(jaxpr.outvars, olds, strict=True)
    ]


def _keeps_type(verdict: Verdict, traced: Any, old: Any) -> bool:
    """Whether a select has the type that later equations were traced for.

    It has not if the verdict varies across the devices of a `shard_map`, and the value does not.
    """
    if old is None or jax.typeof(old) != traced:
        return False
    return varying_axes(verdict.ok) <= varying_axes(old)
