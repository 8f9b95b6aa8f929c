"""The gate that skips a step by a rule of the user's."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.checks import is_one_bool, is_real_scalar
from optx._base.numerics import cast, keep
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.entry import transformation
from optx._core.gate import Account, Evidence, Gate, GateState
from optx._core.protocol import GradientTransformation
from optx._core.record import Fault, SkipRecord


@GateState.register
@state_class(set_by={"arguments": "predicate", "shown": "predicate"})
class SkipIfState(NamedTuple):
    """The predicate's arguments and result on the last step that any gate vetoed, for `explain`."""

    vetoed: jax.Array
    arguments: dict[str, jax.Array]  # In float32, for "grad_norm" and each name that it reads.
    shown: dict[str, jax.Array]  # False for an argument that was left out, or was not a scalar.

    noun = "gate"

    def concern(self, record: SkipRecord) -> None:
        return None

    def has_vetoed(self) -> bool:
        return bool(self.vetoed)

    def explain_skip(self, record: SkipRecord, so_far: Account) -> Account:
        if record.fault != Fault.VETO or not self.vetoed:
            return so_far
        figures = [
            f"{name}={float(x):.4g}" for name, x in self.arguments.items() if self.shown[name]
        ]
        cause = f"skip_if vetoed it, as its predicate was true at {', '.join(figures)}"
        return Account((*so_far.causes, cause), "look at the batches, and at the predicate.")


def skip_if(predicate: Callable[..., Any]) -> GradientTransformation:
    """Skip each step on which `predicate(grad_norm, ...)` is true.

    Put it at the head of the outermost chain, after any loss scale. With several workers, all of
    them skip if the predicate is true on any.

    Args:
        predicate: A function that JAX can trace, which returns one bool. Its first parameter gets
            the unscaled global norm of the gradients. Each other parameter gets the extra argument
            of `update` with that name, which must be passed unless the parameter has a default.

    Returns:
        A gate: a stage that can make its chain skip a step, and that changes no gradient.

    Examples:
        >>> tx = optx.chain(optx.skip_if(lambda grad_norm, tokens: tokens < 8), optx.sgd(1.0))
        >>> [float(tx.update(2.0, tx.init(0.0), tokens=n)[0]) for n in (3, 100)]
        [-0.0, -2.0]
    """
    example = "Try skip_if(lambda grad_norm, loss: loss > 10)."
    if not callable(predicate):
        raise TypeError(f"skip_if: predicate must be a function, got {predicate!r}. {example}")
    signature = inspect.signature(predicate)
    try:
        (first,) = signature.bind_partial("grad_norm").arguments
        rest = [p for p in signature.parameters.values() if p.name != first]
        signature.bind("grad_norm", **{p.name: None for p in rest if _is_named(p)})
    except TypeError:
        raise TypeError(
            f"skip_if: predicate takes {signature}, but must take the gradient norm by position, "
            f"and then extra arguments by name. {example}"
        ) from None
    # `judge` catches this mistake only if `update` gets a `loss`. `data_parallel` would pass none,
    # so refuse it here.
    if first == "loss":
        raise _misnamed_norm(first)
    for name in (p.name for p in rest if _is_named(p)):
        if name in ("grad_norm", "updates", "state", "params"):
            raise ValueError(
                f"skip_if: the predicate names {name}, which is no extra argument of update. It "
                f"gets the gradient norm first, and then extra arguments by name. {example}"
            )
    return transformation(_SkipIf(predicate, first, rest))


def _misnamed_norm(first: str) -> ValueError:
    return ValueError(
        f"skip_if: the predicate's first parameter is named {first}, but it gets the gradient norm "
        f"and not that argument. Write lambda grad_norm, {first}: ..."
    )


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)


class _SkipIf(Gate):
    name = "skip_if"
    state_type = SkipIfState

    def __init__(
        self, predicate: Callable[..., Any], first: str, rest: list[inspect.Parameter]
    ) -> None:
        self.predicate, self.first = predicate, first
        self.reads = tuple(p.name for p in rest if _is_named(p))
        self.required = [p.name for p in rest if _is_named(p) and p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in rest)

    def init(self, params: Tree, frozen: frozenset[Path]) -> SkipIfState:
        each = lambda dtype: {name: jnp.zeros((), dtype) for name in ("grad_norm", *self.reads)}
        return SkipIfState(jnp.zeros((), bool), each(jnp.float32), each(bool))

    def measure(self, norm: jax.Array, extra: Mapping[str, Any]) -> Mapping[str, jax.Array]:
        can_show = lambda x: is_real_scalar(x) or is_one_bool(x)
        return {n: cast(extra[n], jnp.float32) for n in self.reads if can_show(extra.get(n))}

    def judge(self, state: SkipIfState, evidence: Evidence) -> jax.Array:
        extra = evidence.extra
        if self.first in extra and self.first != "grad_norm":
            raise _misnamed_norm(self.first)
        named = {n: x for n, x in extra.items() if n in self.reads or self.takes_any}
        named |= {name: self.require(extra, name) for name in self.required}
        named.pop(self.first, None)
        vetoes = self.predicate(evidence.norm, **named)
        if not is_one_bool(vetoes):
            got = (
                f"{vetoes.dtype}{list(vetoes.shape)}" if hasattr(vetoes, "dtype") else repr(vetoes)
            )
            raise TypeError(
                f"skip_if: the predicate must return one bool, got {got}. Return a comparison, "
                "and reduce an array of bools with any() or all()."
            )
        vetoes = jnp.asarray(vetoes)
        # All workers have the same norm, so only an extra argument can make them disagree.
        return evidence.vetoed_if(evidence.anywhere(vetoes) if named else vetoes)

    def advance(
        self, state: SkipIfState, evidence: Evidence, judged: jax.Array, final: jax.Array
    ) -> SkipIfState:
        seen = {**evidence.measured, "grad_norm": evidence.norm}
        new = SkipIfState(
            judged == Fault.VETO.value,
            {name: cast(seen.get(name, 0), jnp.float32) for name in state.arguments},
            {name: jnp.asarray(name in seen) for name in state.shown},
        )
        return keep(final == Fault.VETO.value, jax.lax.stop_gradient(new), state)
