"""One worker's part of a step: its gradient, loss and model state, over its micro-batches.

Everything is weighted so that the plain mean over the workers gives the result for the whole batch.
`train_step` has a single worker, which may be any number of devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr

from optx._base.boxes import random_state
from optx._base.checks import Check
from optx._base.jaxprs import AnyJaxpr
from optx._base.meshes import all_constrained
from optx._base.numerics import cast, is_any_key, keep, wide_zeros, widen
from optx._base.trees import (
    Path,
    Tree,
    check_alike,
    drop,
    is_trainable,
    leaf_name,
    overlay,
    trainable,
)
from optx._exchange.workers import Workers
from optx._training.batches import micro_batches, shared_of, shares_of, with_own_keys
from optx._training.empty_workers import without_empty_workers
from optx._training.model_state import folded_in, merged, weighted
from optx._training.models import (
    Blueprint,
    refusing_changes,
    variables_after,
    with_static,
    without_static,
)
from optx._training.row_hints import RowHints
from optx.amp._cast.bodies import all_equations
from optx.amp._cast.program import all_ops, unfold
from optx.amp._cast.sites import is_transposed
from optx.amp._scaling import find_scale, scale_loss

Changes = dict[int, jax.Array]  # The leaves of the model's state that change, by their position.


class Carry(NamedTuple):
    """What a step is given and returns, as trees of arrays."""

    params: Tree
    model_states: tuple[Tree, Tree]  # The state inside NNX modules, and that of `has_state`.
    state: Any  # The optimizer's.


class Setting(NamedTuple):
    """What the loss is evaluated in."""

    blueprint: Blueprint
    frozen: frozenset[Path]
    workers: Workers = Workers()  # Those who share the batch.
    worker: jax.Array | None = None  # The number of this worker, if others draw numbers too.
    # On an automatic mesh, the shardings of the parameters and of the batch, if they are known.
    shardings: tuple[Tree, Tree] = None, None
    row_hints: RowHints | None = None


class Outcome(NamedTuple):
    grads: Tree  # This worker's own, under the loss scale.
    aux: Tree  # This worker's own, stacked by micro-batch.
    loss: jax.Array  # This field and the next ones are the same on all workers.
    model_states: tuple[Tree, Tree]
    weight: jax.Array | None  # The whole batch's weight, if there is a `batch_weight`.


class Objective(NamedTuple):
    """The user's loss function, with the arguments that say how to call it."""

    call: str
    loss_fn: Callable[..., Any]
    has_aux: bool
    has_state: bool
    micro_batches: int = 1
    batch_weight: Callable[[Tree], Any] | None = None

    def checked(self, order: str) -> "Objective":
        """The same with plain values, or an error. `order` lists the arguments of the call."""
        check, weigh = Check(self.call), self.batch_weight
        if not callable(self.loss_fn):
            raise TypeError(
                f"{self.call}: loss_fn must be a function, got a {type(self.loss_fn).__name__}. "
                f"The order is {self.call}({order})."
            )
        if not (weigh is None or callable(weigh)):
            example = "lambda batch: batch['mask'].sum()"
            raise TypeError(check.fault("batch_weight", "a function or None", weigh, example))
        flags = check.flag("has_aux", self.has_aux), check.flag("has_state", self.has_state)
        parts = check.integer("micro_batches", self.micro_batches, 1, 4)
        return Objective(self.call, self.loss_fn, *flags, parts, weigh)

    def evaluate(self, setting: Setting, carry: Carry, batch: Tree) -> Outcome:
        workers, count = setting.workers, self.micro_batches
        if setting.worker is not None:
            batch = overlay(batch, with_own_keys(shared_of(batch), setting.worker))
        if count == 1:
            batches, first = jax.tree.map(lambda x: jnp.asarray(x)[None], batch), batch
        else:
            batches = micro_batches(self.call, batch, count, setting.shardings[1])
            first = jax.tree.map(lambda x: x[0], batches)
        shares, weight = jnp.full(count, 1 / count, float), None
        if self.batch_weight is not None:
            shares, weight = shares_of(self.call, self.batch_weight, workers, batches, count)

        loss = _TracedLoss(self, setting, carry, first)
        if count == 1:
            grads, changes, results = loss.differentiated(loss.start, batch, shares[0])
            losses, aux = jax.tree.map(lambda x: x[None], results)
        else:
            grads, changes, (losses, aux) = loss.summed(batches, shares)
        new = {i: merged(workers, shares.sum(), loss.old[i], x) for i, x in changes.items()}
        # No stage reads the gradient of a frozen leaf, so it was not computed.
        grads = overlay(jax.tree.map(jnp.zeros_like, trainable(carry.params)), grads)
        mean = workers.mean(weighted(losses, shares).sum())
        return Outcome(grads, aux, mean, loss.model_states(new), weight)

    def called(self, model: Any, model_state: Tree, batch: Tree) -> tuple[jax.Array, Tree, Tree]:
        """The loss, the new model state and the auxiliary output. The last two may be None."""
        out = self.loss_fn(model, *[model_state] * self.has_state, batch)
        is_pair = lambda x: isinstance(x, tuple | list) and len(x) == 2
        loss, rest = out if is_pair(out) else (out, (None, None))
        both = self.has_state and self.has_aux
        fits = is_pair(out) == (self.has_state or self.has_aux) and (is_pair(rest) or not both)
        if not fits or not is_trainable(loss) or np.ndim(loss):
            raise TypeError(
                f"{self.call}: with has_aux={self.has_aux} and has_state={self.has_state}, loss_fn "
                f"returned {jax.tree.map(np.shape, out)} as shapes. It must return a floating "
                "scalar, or a pair: (loss, aux) with has_aux, (loss, model_state) with has_state, "
                "and (loss, (model_state, aux)) with both."
            )
        new, aux = rest if both else (rest, None) if self.has_state else (None, rest)
        return widen(loss), new, aux if self.has_aux else None


class _TracedLoss:
    """The loss on one micro-batch. It is traced once, which shows what state it changes.

    Attributes:
        old: The leaves of the model's state before the step.
        start: Those that the first micro-batch starts from, where the loss changes them.
    """

    def __init__(self, objective: Objective, setting: Setting, carry: Carry, batch: Tree) -> None:
        self.objective, self.setting, self.carry = objective, setting, carry
        model_states = carry.model_states
        leaves, self.structure = jax.tree.flatten(model_states)
        self.old = {i: cast(x, x.dtype) for i, x in enumerate(map(jnp.asarray, leaves))}
        self.is_random = jax.tree.leaves(random_state(model_states))
        self.trained = drop(trainable(carry.params), setting.frozen)
        self.trained = all_constrained(self.trained, setting.shardings[0])
        trace = jax.make_jaxpr(self._of_arrays, return_shape=True)
        self.jaxpr, self.results = trace(self.trained, self.old, batch)

        self.given, changing = dict(self.old), self.results[1].keys()
        if setting.worker is not None:
            # Each worker gets its own version of a key that the loss advances. A key that never
            # changes stands for a fixed draw, such as a random projection, and stays shared. NNX
            # advances a count in place of the key, so its keys are always made different.
            in_streams = jax.tree.leaves(random_state(model_states, only_streams=True))
            for i, x in self.old.items():
                if is_any_key(x) and (i in changing or in_streams[i]):
                    self.given[i] = folded_in(x, setting.worker)
        self.start = {i: self.given[i] for i in changing}
        if _has_float16(self.jaxpr) and find_scale(objective.call, carry.state) is None:
            self._refuse_float16_gradients(batch)

    def model_states(self, changes: Changes) -> tuple[Tree, Tree]:
        return self.structure.unflatten((self.old | changes).values())

    def _of_arrays(self, trained: Tree, leaves: Changes, batch: Tree) -> tuple[Any, Changes, Tree]:
        call = self.objective.call
        # The trees are built here, since NNX changes its variables in place.
        variables, old_state = self.model_states(leaves)
        params = overlay(self.carry.params, trained)
        model, modules = self.setting.blueprint.assembled(params, variables)
        old_state, batch = without_static((old_state, batch))
        with refusing_changes(call, batch):
            loss, new_state, aux = self.objective.called(model, old_state, batch)
        roles = "one that it returned", "model state that loss_fn got"
        check_alike(call, roles, new_state := with_static(new_state), self.carry.model_states[1])
        after = variables_after(call, modules, self.carry.model_states[0]), new_state
        changes = {}
        for i, (path, x) in enumerate(jax.tree.leaves_with_path(after)):
            if is_trainable(x) and not is_trainable(leaves[i]):
                raise TypeError(
                    f"{call}: loss_fn turned {leaf_name(path[1:])} of the model's state from "
                    f"{leaves[i].dtype} into a float. State must keep its dtype, so start it as a "
                    "float, such as 0.0."
                )
            if x is not leaves[i]:
                changes[i] = cast(x, leaves[i].dtype)
        return loss, changes, jax.tree.map(jnp.asarray, aux)

    def differentiated(self, before: Changes, batch: Tree, share: jax.Array) -> tuple[Any, ...]:
        """A micro-batch's part of the gradient, the state after it, and its loss and aux."""
        workers, is_weighted = self.setting.workers, self.objective.batch_weight is not None

        def scaled(trained: Tree) -> tuple[jax.Array, Any]:
            inputs = jax.tree.leaves((trained, self.given | before, batch))
            if is_weighted and not workers.alone:
                outputs = without_empty_workers(self.jaxpr, inputs, workers, share == 0)
            elif hints := self.setting.row_hints:
                others = len(inputs) - len(jax.tree.leaves(batch))
                outputs = hints.evaluated(
                    self.jaxpr, inputs, [i >= others for i in range(len(inputs))]
                )
            else:
                outputs = eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs)
            loss, after, aux = jax.tree.structure(self.results).unflatten(outputs)
            # The share is on the loss, so that the gradients need only be added. XLA can then move
            # their exchange between devices out of the loop over the micro-batches.
            result = scale_loss(loss, self.carry.state)
            return result * share.astype(result.dtype), (after, (loss, aux))

        grads, (after, results) = jax.grad(scaled, has_aux=True)(self.trained)
        if is_weighted:
            # An empty micro-batch's 0 / 0 is dropped, but not what a collective has sent it.
            is_void = lambda g: share == 0 if workers.alone else (share == 0) & jnp.isnan(g)
            grads = jax.tree.map(lambda g: jnp.where(is_void(g), 0, g), grads)
            stays = {i: x for i, x in before.items() if not self.is_random[i]}
            after |= keep(share != 0, {i: after[i] for i in stays}, stays)
        return grads, after, results

    def summed(self, batches: Tree, shares: jax.Array) -> tuple[Tree, Changes, Any]:
        """The same for all micro-batches in turn. Their losses and aux are stacked."""
        # Left to itself, XLA would split the sum like a spread state, and exchange in every turn.
        at_home = lambda tree: all_constrained(tree, self.setting.shardings[0])

        def add(carry: tuple[Tree, Changes], inputs: Any) -> tuple[Any, Any]:
            grads, changes, results = self.differentiated(carry[1], *inputs)
            total = jax.tree.map(lambda total, g: total + widen(g), carry[0], grads)
            return (at_home(total), changes), results

        start = at_home(wide_zeros(self.trained)), self.start
        (total, changes), results = lax.scan(add, start, (batches, shares))
        return at_home(total), changes, results

    def _refuse_float16_gradients(self, batch: Tree) -> None:
        backward = jax.make_jaxpr(self.differentiated)(self.start, batch, jnp.ones(()))
        for op, _ in all_ops(unfold(backward)):
            if is_transposed(op) and any(map(_is_float16, op.outputs)):
                raise ValueError(
                    f"{self.objective.call}: the backward pass computes in float16, where small "
                    "gradients become zero, and the transform has no loss scale. Start the chain "
                    "with optx.amp.dynamic_loss_scale(), or use bfloat16."
                )


def _is_float16(value: Any) -> bool:
    return getattr(value.aval, "dtype", None) == jnp.float16


def _has_float16(jaxpr: AnyJaxpr) -> bool:
    equations = (inner for eqn in jaxpr.eqns for inner in all_equations(eqn))
    return any(_is_float16(x) for eqn in equations for x in (*eqn.invars, *eqn.outvars))
