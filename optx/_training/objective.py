"""Compute one worker's gradient, loss and model state, over all of its micro-batches.

Each micro-batch is weighted so that the plain mean over the workers gives the result for the whole
batch. `train_step` has a single worker, which may consist of any number of devices.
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
from optx._training.batches import (
    micro_batch_shares,
    micro_batches,
    shared_leaves,
    with_folded_keys,
)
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

# Some or all leaves of the model's state, keyed by their index in the flattened state.
StateLeaves = dict[int, jax.Array]


class Carry(NamedTuple):
    """The values that pass from one training step to the next, as trees of arrays.

    Attributes:
        params: The parameters.
        model_states: Two kinds of model state: the variables of NNX modules other than their
            parameters, and the separate argument that `has_state` adds.
        state: The optimizer state.
    """

    params: Tree
    model_states: tuple[Tree, Tree]
    state: Any


class LossSetup(NamedTuple):
    """What is needed to evaluate the loss, apart from the carry and the batch.

    Attributes:
        blueprint: Rebuilds the user's model from its arrays.
        frozen: The paths of the parameters that the transform freezes. They are not differentiated.
        workers: The workers among which the batch is divided.
        worker: The index of this worker, which is folded into random keys so that each worker draws
            different numbers. None if there are no other workers.
        shardings: The shardings of the parameters and of the batch, where they are known. They are
            needed on an automatic mesh, whose traced arrays do not show their sharding.
        row_hints: Sharding constraints for the activations, which FSDP needs.
    """

    blueprint: Blueprint
    frozen: frozenset[Path]
    workers: Workers = Workers()
    worker: jax.Array | None = None
    shardings: tuple[Tree, Tree] = None, None
    row_hints: RowHints | None = None


class Evaluation(NamedTuple):
    """The result of differentiating the loss on a batch.

    `grads` and `aux` differ between the workers. The other fields are the same on all of them.

    Attributes:
        grads: This worker's gradients, still multiplied by the loss scale.
        aux: This worker's auxiliary output, with a leading axis for the micro-batches.
        loss: The mean loss over the whole batch.
        model_states: The model's state after the last micro-batch, as in `Carry`.
        weight: The total weight of the whole batch, or None without a `batch_weight`.
        jaxpr: The loss on one micro-batch. Its first inputs are the parameters that train.
    """

    grads: Tree
    aux: Tree
    loss: jax.Array
    model_states: tuple[Tree, Tree]
    weight: jax.Array | None
    jaxpr: AnyJaxpr


class Objective(NamedTuple):
    """The user's loss function, with the arguments that say how to call it."""

    call: str
    loss_fn: Callable[..., Any]
    has_aux: bool
    has_state: bool
    micro_batches: int = 1
    batch_weight: Callable[[Tree], Any] | None = None

    def checked(self, order: str) -> "Objective":
        """Validate the user's arguments, and return a copy that holds plain Python values.

        `order` lists the positional arguments of the public function, for the error message.
        """
        check, weight_fn = Check(self.call), self.batch_weight
        if not callable(self.loss_fn):
            raise TypeError(
                f"{self.call}: loss_fn must be a function, got a {type(self.loss_fn).__name__}. "
                f"The order is {self.call}({order})."
            )
        if not (weight_fn is None or callable(weight_fn)):
            example = "lambda batch: batch['mask'].sum()"
            raise TypeError(check.fault("batch_weight", "a function or None", weight_fn, example))
        flags = check.flag("has_aux", self.has_aux), check.flag("has_state", self.has_state)
        parts = check.integer("micro_batches", self.micro_batches, 1, 4)
        return Objective(self.call, self.loss_fn, *flags, parts, weight_fn)

    def evaluate(self, setup: LossSetup, carry: Carry, batch: Tree) -> Evaluation:
        """Differentiate the loss on this worker's part of the batch, by micro-batches."""
        workers, count = setup.workers, self.micro_batches
        if setup.worker is not None:
            batch = overlay(batch, with_folded_keys(shared_leaves(batch), setup.worker))
        if count == 1:
            batches, first = jax.tree.map(lambda x: jnp.asarray(x)[None], batch), batch
        else:
            batches = micro_batches(self.call, batch, count, setup.shardings[1])
            first = jax.tree.map(lambda x: x[0], batches)
        shares, weight = jnp.full(count, 1 / count, float), None
        if self.batch_weight is not None:
            shares, weight = micro_batch_shares(
                self.call, self.batch_weight, workers, batches, count
            )

        loss = _TracedLoss(self, setup, carry, first)
        if count == 1:
            grads, changes, results = loss.gradient(loss.start, batch, shares[0])
            losses, aux = jax.tree.map(lambda x: x[None], results)
        else:
            grads, changes, (losses, aux) = loss.summed_gradient(batches, shares)
        new = {i: merged(workers, shares.sum(), loss.old[i], x) for i, x in changes.items()}
        # Frozen parameters were not differentiated. They get zeros, which no stage reads.
        grads = overlay(jax.tree.map(jnp.zeros_like, trainable(carry.params)), grads)
        mean = workers.mean(weighted(losses, shares).sum())
        return Evaluation(grads, aux, mean, loss.model_states(new), weight, loss.jaxpr)

    def call_loss_fn(
        self, model: Any, model_state: Tree, batch: Tree
    ) -> tuple[jax.Array, Tree, Tree]:
        """Call the user's loss function, and check the structure of what it returns.

        Returns:
            The loss, the new model state (None without `has_state`), and the auxiliary output (None
            without `has_aux`).
        """
        args = (model, model_state, batch) if self.has_state else (model, batch)
        out = self.loss_fn(*args)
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
        if both:
            new_state, aux = rest
        elif self.has_state:
            new_state, aux = rest, None
        else:
            new_state, aux = None, rest
        return widen(loss), new_state, aux if self.has_aux else None


class _TracedLoss:
    """The loss on one micro-batch, traced to a jaxpr.

    The user's function is traced only once. The trace shows which leaves of the model's state the
    function changes, and whether it computes in float16. Each micro-batch then runs the same jaxpr.

    Attributes:
        old: All leaves of the model's state before the step.
        given: The same leaves as the loss receives them, with random keys that differ by worker.
        start: The entries of `given` that the loss changes. They pass from one micro-batch to the
            next.
        trained: The parameters to differentiate, with None in place of the others.
        results: The shapes of the loss, of the changed state and of the auxiliary output.
    """

    def __init__(self, objective: Objective, setup: LossSetup, carry: Carry, batch: Tree) -> None:
        self.objective, self.setup, self.carry = objective, setup, carry
        model_states = carry.model_states
        leaves, self.structure = jax.tree.flatten(model_states)
        self.old = {i: cast(x, x.dtype) for i, x in enumerate(map(jnp.asarray, leaves))}
        self.is_random = jax.tree.leaves(random_state(model_states))
        self.trained = drop(trainable(carry.params), setup.frozen)
        self.trained = all_constrained(self.trained, setup.shardings[0])
        trace = jax.make_jaxpr(self._pure_loss, return_shape=True)
        self.jaxpr, self.results = trace(self.trained, self.old, batch)

        self.given, changing = dict(self.old), self.results[1].keys()
        if setup.worker is not None:
            # A key that the loss advances must differ between the workers. A key that never changes
            # stands for a fixed draw, such as a random projection, so all workers share it. An NNX
            # stream advances a count instead of its key, so its key is always made to differ.
            in_streams = jax.tree.leaves(random_state(model_states, only_streams=True))
            for i, x in self.old.items():
                if is_any_key(x) and (i in changing or in_streams[i]):
                    self.given[i] = folded_in(x, setup.worker)
        self.start = {i: self.given[i] for i in changing}
        if _has_float16(self.jaxpr) and find_scale(objective.call, carry.state) is None:
            self._refuse_float16_gradients(batch)

    def model_states(self, changes: StateLeaves) -> tuple[Tree, Tree]:
        """The model's state as trees, with the leaves in `changes` replaced."""
        return self.structure.unflatten((self.old | changes).values())

    def _pure_loss(
        self, trained: Tree, leaves: StateLeaves, batch: Tree
    ) -> tuple[Any, StateLeaves, Tree]:
        """The loss as a pure function of arrays. It also returns the changed state and the aux."""
        call = self.objective.call
        # The model is rebuilt inside the trace, because NNX changes its variables in place.
        variables, old_state = self.model_states(leaves)
        params = overlay(self.carry.params, trained)
        model, modules = self.setup.blueprint.assembled(params, variables)
        old_state, batch = without_static((old_state, batch))
        with refusing_changes(call, batch):
            loss, new_state, aux = self.objective.call_loss_fn(model, old_state, batch)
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

    def gradient(self, before: StateLeaves, batch: Tree, share: jax.Array) -> tuple[Any, ...]:
        """Differentiate the loss on one micro-batch.

        Args:
            before: The changing leaves of the model's state, before this micro-batch.
            batch: The micro-batch.
            share: The factor with which this micro-batch enters the worker's gradient.

        Returns:
            The gradient times `share` and the loss scale, the changing leaves after this
            micro-batch, and the pair `(loss, aux)`.
        """
        workers, is_weighted = self.setup.workers, self.objective.batch_weight is not None

        def scaled(trained: Tree) -> tuple[jax.Array, Any]:
            inputs = jax.tree.leaves((trained, self.given | before, batch))
            if is_weighted and not workers.alone:
                outputs = without_empty_workers(self.jaxpr, inputs, workers, share == 0)
            elif hints := self.setup.row_hints:
                first_of_batch = len(inputs) - len(jax.tree.leaves(batch))
                is_from_batch = [i >= first_of_batch for i in range(len(inputs))]
                outputs = hints.evaluated(self.jaxpr, inputs, is_from_batch)
            else:
                outputs = eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs)
            loss, after, aux = jax.tree.structure(self.results).unflatten(outputs)
            # The share multiplies the loss, so that the total gradient is a plain sum. Only then
            # does XLA move the exchange between devices out of the loop over the micro-batches.
            result = scale_loss(loss, self.carry.state)
            return result * share.astype(result.dtype), (after, (loss, aux))

        grads, (after, results) = jax.grad(scaled, has_aux=True)(self.trained)
        if is_weighted:
            # The loss of a micro-batch of weight 0 is 0 / 0, so its gradient is dropped. With
            # several workers only NaNs are dropped, because a collective in the loss can pass the
            # valid gradients of other workers through this one.
            is_dropped = lambda g: share == 0 if workers.alone else (share == 0) & jnp.isnan(g)
            grads = jax.tree.map(lambda g: jnp.where(is_dropped(g), 0, g), grads)
            # Such a micro-batch does not change the model's state either, except its random state.
            unchanged = {i: x for i, x in before.items() if not self.is_random[i]}
            after |= keep(share != 0, {i: after[i] for i in unchanged}, unchanged)
        return grads, after, results

    def summed_gradient(self, batches: Tree, shares: jax.Array) -> tuple[Tree, StateLeaves, Any]:
        """Scan `gradient` over the micro-batches. Gradients are summed, losses and aux stacked."""
        # The running sum is sharded like the parameters. Otherwise XLA would shard it like a state
        # under `spread_over`, and the devices would communicate for every micro-batch.
        like_params = lambda tree: all_constrained(tree, self.setup.shardings[0])

        def add(carry: tuple[Tree, StateLeaves], inputs: Any) -> tuple[Any, Any]:
            grads, changes, results = self.gradient(carry[1], *inputs)
            total = jax.tree.map(lambda total, g: total + widen(g), carry[0], grads)
            return (like_params(total), changes), results

        start = like_params(wide_zeros(self.trained)), self.start
        (total, changes), results = lax.scan(add, start, (batches, shares))
        return like_params(total), changes, results

    def _refuse_float16_gradients(self, batch: Tree) -> None:
        """Raise if the backward pass computes in float16. Called if there is no loss scale."""
        backward = jax.make_jaxpr(self.gradient)(self.start, batch, jnp.ones(()))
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
