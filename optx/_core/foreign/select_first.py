"""Rewrite a stage's traced program so that it chooses between its new and old state early.

To undo a finished step, the old and the new state must be in memory side by side. So each select is
moved to the equation that computes the new value, and the later equations read what was selected:

    as traced                          as rewritten
    v2 = b2 * v + (1 - b2) * g * g     v2 = where(ok, b2 * v + (1 - b2) * g * g, v)
    update = g / sqrt(v2)              update = g / sqrt(where(ok, v2, 0.5))
    v3 = where(ok, v2, v)

Nothing reads `v` after that, so XLA overwrites it in place. On a good step the results are the
same. On any other step the later equations get values that the stage never made, and their results
are thrown away. That is harmless only for the primitives listed here, so a program that has any
other runs as it was traced, and selects afterwards.
"""

import collections
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.errors import JAXIndexError, JAXTypeError
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, take_current_trace
from jax.interpreters.ad import zeros_like_aval

from optx._base import xla
from optx._base.boxes import loaded
from optx._base.jaxprs import CALLS, AnyJaxpr, as_written, bind, opened, plain_call, words
from optx._base.numerics import derivative_if, keep, varying_axes
from optx._base.trees import Tree, is_trainable
from optx._core.foreign.good_inputs import with_good_inputs

# These primitives are pure, and cost little more than reading their inputs.
_CHEAP = CALLS | words("""
    abs add add_any and argmax argmin atan atan2 axis_index bitcast_convert_type broadcast_in_dim
    cbrt ceil checkpoint clamp complex concatenate cond conj convert_element_type copy cos cummax
    cummin cumprod cumsum custom_jvp_call custom_vjp_call eq erf erfc exp exp2 expm1 floor ge gt
    imag iota is_finite le logistic lt max min mul name ne neg nextafter not optimization_barrier or
    pad platform_index pvary random_bits random_fold_in random_seed random_split random_unwrap
    random_wrap real reduce reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod
    reduce_sum remat2 reshape reshard rev round select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin slice split square squeeze stack
    stop_gradient sub tanh tile transpose unstack xor
""")
# These are pure and cheap too, but are not defined for all inputs, and `checkify` would report a
# bad input even if the result is thrown away. Each maps to the position of the first operand that
# can be out of its domain, and to a safe value for that operand and the later ones.
_LIMITED_DOMAIN = {
    **dict.fromkeys(words("erf_inv integer_pow log log1p pow rsqrt sqrt"), (0, 0.5)),
    **dict.fromkeys(words("div rem"), (1, 1)),
    **dict.fromkeys(words("dynamic_slice gather"), (1, 0)),
    "dynamic_update_slice": (2, 0),
}
# These are pure, but cost too much to run twice.
_COSTLY = words("conv_general_dilated dot_general pmax pmin psum psum_invariant scan sort top_k")
# These may loop for ever or have side effects, so they must not even run on a skipped step.
_UNSAFE_TO_RUN = words(
    "addupdate check debug_callback debug_print io_callback pure_callback swap while"
)


class Verdict(NamedTuple):
    """How to choose between each new array of a state and the old one."""

    ok: jax.Array
    # The run after a trial may round differently. For example, the argument of a root that was 0 in
    # the trial may be just below 0 here. So in that run, an entry that is not finite keeps its old
    # value too.
    after_trial: bool = False

    def choose(self, new: Any, old: Any) -> Any:
        """The array to keep: `new` or `old`. If `old` is None, `new` is no part of the state."""
        if old is None or new is old:
            return new
        is_checked = self.after_trial and is_trainable(old)
        return keep(self.ok & jnp.isfinite(new) if is_checked else self.ok, new, old)


class Program(NamedTuple):
    """The traced `update` of another library's stage, which returns the updates and the state."""

    jaxpr: AnyJaxpr
    structure: Any
    primitives: frozenset[str]

    @classmethod
    def of(cls, ok: jax.Array, update: Callable[..., Any], *args: Tree) -> "Program | None":
        """Trace `update`. The result is None if that is impossible, or would gain nothing."""
        if not (isinstance(lax.full((), 0), Tracer) or isinstance(ok, Tracer)):
            return None  # Outside jit nothing is fused, and a stage may branch on values.
        traces = []

        def watched(*args: Tree) -> tuple[Tree, Tree]:
            with take_current_trace() as trace:
                traces.append(weakref.ref(trace))
            return update(*args)

        try:
            jaxpr, shapes = jax.make_jaxpr(watched, return_shape=True)(*args)
        except (JAXTypeError, JAXIndexError, loaded("flax.errors", "TraceContextError")):
            return None  # It needs a value that is concrete, or a variable, in its caller's trace.
        found = frozenset(name for eqn in jaxpr.eqns for name in _primitives(eqn))
        # A stage may store a value outside its results, for its caller to log. That keeps this
        # trace alive, and the value is useless outside it. So the stage is called again in the
        # caller's trace, to store a valid one. If it has stored nothing, that call is harmless,
        # since XLA drops what nobody reads.
        if traces[0]():
            if jaxpr.effects:
                return None
            update(*args)
        return cls(jaxpr, jax.tree.structure(shapes), found)

    @property
    def is_repeatable(self) -> bool:
        """Whether running the program twice is cheap, and has no side effects."""
        return self.primitives <= _CHEAP | _LIMITED_DOMAIN.keys()

    def run(self, args: Tree, ok: jax.Array) -> tuple[Tree, Tree]:
        """The updates and the new state, without selects. They mean nothing unless `ok`."""
        consts, inputs = self._inputs(args, ok)
        if is_unsafe := self.primitives & _UNSAFE_TO_RUN:
            ok, (consts, inputs) = with_good_inputs(ok, (consts, inputs))
        traced = lambda: self._evaluated(consts, inputs, [], Verdict(ok))
        idle = lambda: list(map(zeros_like_aval, self.jaxpr.out_avals))
        return self.structure.unflatten(lax.cond(ok, traced, idle) if is_unsafe else traced())

    def guarded(self, args: Tree, old: Tree, verdict: Verdict) -> tuple[Tree, Tree]:
        """The updates and the state, with each array of the state chosen by `verdict`."""
        if not self.primitives <= _CHEAP | _COSTLY | _LIMITED_DOMAIN.keys():
            updates, new = self.run(args, verdict.ok)
            return updates, jax.tree.map(verdict.choose, new, old)
        consts, inputs = self._inputs(args, verdict.ok)
        results = self._evaluated(consts, inputs, jax.tree.leaves(old), verdict)
        return self.structure.unflatten(results)

    def _evaluated(
        self, consts: list[Any], inputs: list[Any], olds: list[Any], verdict: Verdict
    ) -> list[Any]:
        """The leaves of the results. The last ones are the state, and are chosen against `olds`."""
        olds = [None] * (self.structure.num_leaves - len(olds)) + olds
        results = _rewritten(self.jaxpr, consts, [(x, False) for x in inputs], olds, verdict)
        return [x for x, _ in results]

    def _inputs(self, args: Tree, ok: jax.Array) -> list[list[Any]]:
        """The constants and the inputs, through which a skipped step passes no derivative.

        Multiplying that derivative by zero would not do, since it may be NaN.
        """
        both = self.jaxpr.consts, jax.tree.leaves(args)
        return [[derivative_if(ok, x) for x in values] for values in both]


def _primitives(eqn: JaxprEqn) -> Iterator[str]:
    yield eqn.primitive.name
    for held in jaxprs_in_params(eqn.params):
        yield from (name for inner in held.eqns for name in _primitives(inner))


Marked = tuple[Any, bool]  # A value, and whether it depends on an early select.


def _rewritten(
    closed: AnyJaxpr,
    consts: Sequence[Any],
    inputs: Sequence[Marked],
    olds: Sequence[Any],
    verdict: Verdict,
) -> list[Marked]:
    """Evaluate a jaxpr. Each output with an old value in `olds` is selected where it is made."""
    jaxpr, ok = opened(closed), verdict.ok
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {var: (x, False) for var, x in zip(jaxpr.constvars, consts, strict=True)}
    read = lambda atom: (atom.val, False) if isinstance(atom, Literal) else values[atom]

    # If one variable is several leaves of the state, it is selected early for the first of them.
    early, chosen = collections.defaultdict(lambda: None), {}
    for atom, old in zip(jaxpr.outvars, olds, strict=True):
        is_computed = not isinstance(atom, Literal) and atom not in values
        if is_computed and early[atom] is None and _keeps_type(ok, atom.aval, old):
            early[atom] = old

    atoms = (atom for eqn in jaxpr.eqns for atom in eqn.invars)
    readers = collections.Counter(atom for atom in atoms if not isinstance(atom, Literal))
    shared = lambda x, var: x if jnp.ndim(x) else xla.computed_once(x, readers[var])
    for eqn in jaxpr.eqns:
        operands, replaced = list(map(read, eqn.invars)), [early[var] for var in eqn.outvars]
        is_marked = any(mark for _, mark in operands)
        with as_written(eqn):
            # Rewrite inside a call if it reads or computes new state, or if it has several results,
            # as a bias correction over all leaves does.
            is_opened = is_marked or len(replaced) > 1 or any(old is not None for old in replaced)
            if is_opened and (body := plain_call(eqn)):
                results = _rewritten(body, getattr(body, "consts", ()), operands, replaced, verdict)
            else:
                made = map(verdict.choose, bind(eqn, _made_safe(eqn, operands, ok)), replaced)
                results = [(x, is_marked) for x in map(shared, made, eqn.outvars)]
            for var, result, old in zip(eqn.outvars, results, replaced, strict=True):
                chosen[var] = result
                values[var] = result if old is None else (derivative_if(ok, result[0]), True)

    def output(atom: Any, old: Any) -> Marked:
        if old is not None and not isinstance(atom, Literal) and early[atom] is old:
            return chosen[atom]
        return verdict.choose(read(atom)[0], old), read(atom)[1] or old is not None

    return list(map(output, jaxpr.outvars, olds))


def _made_safe(eqn: JaxprEqn, operands: list[Marked], ok: jax.Array) -> list[Any]:
    """The operands. Unless `ok`, those that could be outside the domain of `eqn` are replaced."""
    has_limited_domain = any(name in _LIMITED_DOMAIN for name in _primitives(eqn))
    first, safe = _LIMITED_DOMAIN.get(
        eqn.primitive.name, (0 if has_limited_domain else len(operands), 0.5)
    )
    result = [x for x, _ in operands]
    for i, (x, mark) in enumerate(operands):
        if mark and i >= first and _keeps_type(ok, jax.typeof(x), x) and _is_number(x):
            result[i] = jnp.where(ok, x, lax.full_like(x, safe, shape=()))
    return result


def _is_number(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.number)


def _keeps_type(ok: jax.Array, traced: Any, old: Any) -> bool:
    """Whether a select between a value and `old` has the type that the value was `traced` with.

    The type changes if the verdict varies across the devices of a `shard_map` and the value does
    not.
    """
    return old is not None and jax.typeof(old) == traced and varying_axes(ok) <= varying_axes(old)
