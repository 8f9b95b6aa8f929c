"""One worker's part of a step: its gradient, loss and model state, over its micro-batches.

Everything is weighted so that the plain mean over the workers gives the result for the whole batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base.checks import Check, is_real_scalar
from optx._base.meshes import layout_of, named_sharding, spec_of
from optx._base.numerics import cast, is_key, wide_zeros, widen
from optx._base.trees import Tree, check_alike, is_trainable, overlay, trainable
from optx._exchange.workers import Workers
from optx.amp._scaling import scale_loss

Changes = list[jax.Array | None]  # The new leaves of the model state, or None where unchanged.


class Outcome(NamedTuple):
    grads: Tree  # This worker's own, under the loss scale.
    aux: Tree  # This worker's own, stacked by micro-batch.
    loss: jax.Array  # This field and the next ones are the same on all workers.
    model_state: Tree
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

    def evaluate(
        self, workers: Workers, params: Tree, model_state: Tree, state: Any, batch: Tree
    ) -> Outcome:
        # Mark the parameters as varying across workers. Otherwise jax.grad all-reduces the
        # gradients of every micro-batch, and before `dgc` can compress them.
        floats = workers.own(trainable(params))
        old, structure = jax.tree.flatten(model_state)

        def differentiated(leaves: list[jax.Array], batch: Tree, part: Any) -> tuple[Tree, Any]:
            def scaled(floats: Tree) -> tuple[jax.Array, Any]:
                # The trees are built here, since NNX changes its variables in place.
                args = overlay(params, floats), structure.unflatten(leaves), batch
                loss, new, aux = self._called(*args)
                check_alike(
                    self.call,
                    ("one that it returned", "model state that loss_fn got"),
                    new,
                    model_state,
                )
                changes = [
                    None if a is b else jnp.asarray(a, b.dtype)
                    for a, b in zip(jax.tree.leaves(new), leaves, strict=True)
                ]
                # A loss that a collective has made the same on all workers counts once for each of
                # them, as it would if each had computed it alone.
                result = scale_loss(workers.own(loss), state)
                result = result if part is None else result * part.astype(result.dtype)
                return result, (loss, changes, jax.tree.map(jnp.asarray, aux))

            grads, rest = jax.grad(scaled, has_aux=True)(floats)
            if part is None:
                return grads, rest
            # An empty micro-batch's 0 / 0 is dropped, but not what a collective has sent it.
            return jax.tree.map(lambda g: jnp.where((part == 0) & jnp.isnan(g), 0, g), grads), rest

        batches = jax.tree.map(self._split, batch)
        parts, weight = self._parts(workers, batches)
        shares = jnp.full(self.micro_batches, 1 / self.micro_batches, float)
        shares = shares if parts is None else shares * parts
        if self.micro_batches == 1:
            grads, rest = differentiated(old, batch, None if parts is None else parts[0])
            rest = jax.tree.map(lambda x: x[None], rest)
        else:
            grads, rest = _looped(differentiated, workers, floats, old, batches, parts)
        losses, changes, aux = rest
        new = [merged(workers, shares, *pair) for pair in zip(old, changes, strict=True)]
        loss = workers.mean(_weighted(losses, shares).sum(0))
        return Outcome(grads, aux, loss, structure.unflatten(new), weight)

    def _called(self, params: Tree, model_state: Tree, batch: Tree) -> tuple[jax.Array, Tree, Tree]:
        """The loss, the new model state and the auxiliary output. The last two may be None."""
        out = (
            self.loss_fn(params, model_state, batch)
            if self.has_state
            else self.loss_fn(params, batch)
        )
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

    def _split(self, x: jax.Array) -> jax.Array:
        """A leaf of the batch with a first axis for the micro-batches, which is not sharded."""
        shape, sharding = (self.micro_batches, len(x) // self.micro_batches, *x.shape[1:]), None
        if any(layout := layout_of(x)) and (own := named_sharding(x)):
            sharding = own.update(spec=spec_of(((), *layout)))
        return lax.reshape(x, shape, out_sharding=sharding)

    def _parts(self, workers: Workers, batches: Tree) -> tuple[jax.Array | None, jax.Array | None]:
        """Each micro-batch's weight over the mean of all, and the whole batch's weight.

        The first must weigh the loss and not the gradient, since a collective in the loss mixes the
        workers' gradients.
        """
        if (weigh := self.batch_weight) is None:
            return None, None

        def weight_of(batch: Tree) -> jax.Array:
            if not is_real_scalar(weight := weigh(batch)):
                raise TypeError(
                    f"{self.call}: batch_weight must return one real number, got "
                    f"{jax.tree.map(np.shape, weight)} as shapes. Try lambda batch: mask.sum()."
                )
            return cast(weight, jnp.result_type(float))

        weights = jax.vmap(weight_of)(batches)
        # A negative weight becomes NaN, and so do the gradients, which skips the step.
        total = workers.mean(jnp.where(weights >= 0, weights, jnp.nan).sum()) * workers.size
        return jnp.where(total == 0, 1, weights / total * (workers.size * len(weights))), total


def _looped(
    differentiated: Callable[..., Any],
    workers: Workers,
    floats: Tree,
    old: list[jax.Array],
    batches: Tree,
    parts: jax.Array | None,
) -> tuple[Tree, Any]:
    """The mean of the micro-batches' gradients, and their other results, stacked.

    Each starts from the old statistics, so that those move as far as for one batch. Counters and
    keys pass from one to the next, so that each draws its own dropout.
    """

    count = len(jax.tree.leaves(batches)[0])

    def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
        total, counters = carry
        grads, rest = differentiated(overlay(old, counters), *inputs)
        total = jax.tree.map(lambda t, g: t + widen(g) / count, total, grads)
        return (total, workers.own(_counters(overlay(overlay(old, counters), rest[1])))), rest

    start = workers.own((wide_zeros(floats), _counters(old)))
    (total, _), rest = lax.scan(step, start, (batches, parts))
    return total, rest


def _counters(leaves: list[jax.Array]) -> Changes:
    return [None if is_trainable(x) else x for x in leaves]


def _weighted(x: jax.Array, shares: jax.Array) -> jax.Array:
    """`x` times the shares along its leading axes. An empty micro-batch's 0 / 0 counts as zero."""
    x = widen(x)
    shares = shares.reshape(shares.shape + (1,) * (x.ndim - shares.ndim))
    return jnp.where(shares == 0, 0, x * shares.astype(x.dtype))


def merged(workers: Workers, shares: Any, old: Any, new: jax.Array | None, first: Any = 0) -> Any:
    """One leaf of the model state, from its value after each micro-batch on each worker."""
    if new is None:
        return old
    if not is_trainable(old):  # A count or a key has no mean, so that of worker `first` is kept.
        if workers.shares(new):
            return new[-1]
        if is_key(new):  # JAX cannot gather keys as they are.
            data = workers.gather(jax.random.key_data(new[-1]))[first]
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
        return workers.gather(new[-1])[first]
    # A mean of equal values may round, so what changed nowhere keeps its bits.
    value = _weighted(new, shares).sum(0)
    mean, changed = workers.mean(jnp.stack([value, (new != old[None]).any(0).astype(value.dtype)]))
    return jnp.where(changed == 0, old, mean.astype(old.dtype))
