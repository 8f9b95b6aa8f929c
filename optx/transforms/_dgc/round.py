"""One round of Deep Gradient Compression: every leaf's selection, and the workers' mean.

Each worker adds its gradient g to its momentum u, and u to its residual v. It sends the k entries
of v that are largest in magnitude, and zeroes both buffers there. The rest stays for a later round.
Here are two workers and a leaf of four entries, with momentum 0.5 and sparsity 0.75, so k = 1:

                      worker 0          worker 1
    u and v before    [2, 0, 0,  2]     [0, 2, -2, 0]
    g                 [1, 2, 0, -1]     [1, 0, -3, 1]
    u = 0.5 u + g     [2, 2, 0,  0]     [1, 1, -4, 1]
    v = v + u         [4, 2, 0,  2]     [1, 3, -6, 1]
    sent              4 at index 0      -6 at index 2
    u that stays      [0, 2, 0,  0]     [1, 1,  0, 1]
    v that stays      [0, 2, 0,  2]     [1, 3,  0, 1]

Both workers get the mean of what was sent, [2, 0, -3, 0], as their update.

Examples:
    >>> tx = optx.dgc(momentum=0.5, sparsity=(0.75,), min_size=4, axis_name="workers")
    >>> before = jnp.array([[2.0, 0, 0, 2], [0, 2, -2, 0]])
    >>> grads = jnp.array([[1.0, 2, 0, -1], [1, 0, -3, 1]])
    >>> worker = lambda g, old: tx.update(g, tx.init(g)._replace(u=old, v=old))
    >>> mean, state = jax.jit(jax.vmap(worker, axis_name="workers"))(grads, before)
    >>> mean.tolist()
    [[2.0, 0.0, -3.0, 0.0], [2.0, 0.0, -3.0, 0.0]]
    >>> state.u.tolist()
    [[0.0, 2.0, 0.0, 0.0], [1.0, 1.0, 0.0, 1.0]]
    >>> state.v.tolist()
    [[0.0, 2.0, 0.0, 2.0], [1.0, 3.0, 0.0, 1.0]]
"""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base import xla
from optx._base.numerics import varying_along, wide_dtype
from optx._core.protocol import Flow
from optx._exchange.largest_entries import Kept, LargestEntries, Marks
from optx._exchange.mean import Bucket, Table, packed_mean
from optx._exchange.wire import Wire
from optx._exchange.workers import Workers
from optx.transforms._dgc.residual import Buffers, Rule

Held = list[list[Buffers]]  # For each bucket, the (u, v) of each of its leaves.


class Outcome(NamedTuple):
    tables: list[Table]  # The mean of each bucket.
    small: list[jax.Array]  # The mean of each small leaf.
    held: Held
    marks: list[Marks]  # For each bucket, if any phase selects by mask.


class Round(NamedTuple):
    """Joins the momentum rule to the compressors. None in place of one stands for a dense phase."""

    buckets: list[Bucket]
    workers: Workers
    split: frozenset[str]  # The axes of a `shard_map` that split all these leaves.
    rule: Rule

    def run(
        self, grads: Flow, held: Held, due: Mapping[LargestEntries | None, jax.Array | None]
    ) -> Outcome:
        """Run the round with the compressor that is due. If the step is skipped, send nothing.

        Args:
            grads: Its tree is a pair: the leaves of each bucket, and the small leaves, which are
                not compressed.
            held: The buffers before the round.
            due: For each compressor, whether this step uses it. At most one flag is true, and None
                counts as true.
        """
        rows = lambda bucket, c: bucket.rows if c is None else c.rows(bucket, self.workers.size)
        # Start from the outcome of a skipped step, with tables large enough for any phase.
        has_ramp = len(due) > 1
        tables = [Table.zeros(b, max(rows(b, c) for c in due), has_ramp) for b in self.buckets]
        masked = {c: now for c, now in due.items() if c and c.by_mask}
        # In some branches of a ramp, XLA would copy u and v to add the gradient. So it is added
        # once, before them.
        if is_built_up := has_ramp or bool(masked):
            held = self._built_up(grads, held, _any(now for c, now in due.items() if c))
        marks = [Marks.none(b, c.wire) for c in list(masked)[:1] for b in self.buckets]
        outcome = self._typed(Outcome(tables, list(map(zero_mean, grads.tree[1])), held, marks))

        # The phases that select by mask share all their code, but for the size of a message.
        gathers = lambda c: any(c.gathers(b, self.workers.size) for b in self.buckets)
        shared = [{c: now} for c, now in masked.items() if gathers(c)]
        shared += filter(None, [{c: now for c, now in masked.items() if not gathers(c)}])
        branches = [
            (_any(own.values()), functools.partial(self._marked, grads, own)) for own in shared
        ]
        if masked:
            keep_rest = functools.partial(self._unmarked, next(iter(masked)).wire)
            (now, send), *more = branches
            both = [(now, lambda idle: keep_rest(send(idle)))]
            branches = [*branches, (_any(masked.values()), keep_rest)] if more else both
        exchange = functools.partial(self._exchange, grads, is_built_up)
        branches += [
            (now, functools.partial(exchange, c)) for c, now in due.items() if c not in masked
        ]
        if any(isinstance(now, Tracer) for now in due.values()):
            return xla.each_if(branches, outcome)
        # Outside jit a conditional would be compiled anew on each call, so Python picks branches.
        for now, branch in branches:
            outcome = branch(outcome) if now is None or now else outcome
        return outcome

    def _built_up(self, grads: Flow, held: Held, now: jax.Array | None) -> Held:
        pairs = zip(held, grads.values()[0], strict=True)
        return [[self.rule.built_up(*x, now) for x in zip(*pair, strict=True)] for pair in pairs]

    def _typed(self, outcome: Outcome) -> Outcome:
        """`outcome` with the types that every branch returns."""
        held, marks = self.workers.own((outcome.held, outcome.marks))
        outcome = outcome._replace(held=held, marks=marks)
        return jax.tree.map(lambda x: varying_along(x, self.split), outcome)

    def _exchange(
        self, grads: Flow, is_built_up: bool, compressor: LargestEntries | None, idle: Outcome
    ) -> Outcome:
        """The branch for one compressor. `idle` has the buffers, and the room for the means."""
        large, small = grads.values()
        if compressor is None:
            sent = list(map(self._dense, self.buckets, large, idle.held, idle.tables))
        else:
            send = functools.partial(self._compressed, compressor)
            held = idle.held if is_built_up else self._built_up(grads, idle.held, None)
            sent = list(map(send, self.buckets, held, idle.tables))
        tables, held = [table for table, _ in sent], [buffers for _, buffers in sent]
        return self._typed(Outcome(tables, packed_mean(small, self.workers), held, idle.marks))

    def _compressed(
        self, compressor: LargestEntries, bucket: Bucket, held: list[Buffers], room: Table
    ) -> tuple[Table, list[Buffers]]:
        table, kept = compressor.by_index(bucket, [v for _, v in held], room, self.workers)
        return table, _left(held, kept)

    def _marked(self, grads: Flow, due: Mapping[LargestEntries, Any], idle: Outcome) -> Outcome:
        """The branch for phases that select by mask. It leaves the buffers to `_unmarked`."""
        (first, _), *others = due.items()
        sent = []
        for bucket, held, room in zip(self.buckets, idle.held, idle.tables, strict=True):
            k = jnp.array(first.ks(bucket), jnp.int32)
            for compressor, now in others:
                k = jnp.where(now, np.array(compressor.ks(bucket), np.int32), k)
            sent.append(first.marked(bucket, [v for _, v in held], k, room, self.workers))
        tables, marks = [table for table, _ in sent], [own for _, own in sent]
        small = packed_mean(grads.values()[1], self.workers)
        return self._typed(Outcome(tables, small, idle.held, marks))

    def _unmarked(self, wire: Wire, sent: Outcome) -> Outcome:
        rows = zip(self.buckets, sent.held, sent.marks, strict=True)
        left = [_left(held, own.kept(b, [v for _, v in held], wire)) for b, held, own in rows]
        return self._typed(sent._replace(held=left))

    def _dense(
        self, bucket: Bucket, grads: list[jax.Array], held: list[Buffers], room: Table
    ) -> tuple[Table, list[Buffers]]:
        held = [(u, self.rule.decayed(v)) for u, v in held]
        table = room.filled(list(map(self.rule.dense_share, held, grads))).mean(self.workers)
        means = [table.leaf(start, g.shape) for start, g in zip(bucket.starts, grads, strict=True)]
        return table, list(map(self.rule.after_dense, held, means))


def _left(held: list[Buffers], kept: list[Kept]) -> list[Buffers]:
    pairs = zip(held, kept, strict=True)
    return [(None if u is None else own.cleared(u), own.residual) for (u, _), own in pairs]


def _any(flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, flags)


def zero_mean(like: jax.Array) -> jax.Array:
    """Zeros typed as shared by all workers, as a mean is. `zeros_like` would make them varying."""
    return jnp.zeros(np.shape(like), wide_dtype(like))
