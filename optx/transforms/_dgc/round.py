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
from optx._core.flow import Flow
from optx._exchange.largest_entries import Kept, LargestEntries, Marks
from optx._exchange.mean import Bucket, Table, packed_mean
from optx._exchange.wire import Wire
from optx._exchange.workers import Workers
from optx.transforms._dgc.residual import Buffers, Rule

BucketBuffers = list[list[Buffers]]  # For each bucket, the (u, v) of each of its leaves.


class Outcome(NamedTuple):
    """The result of a round. Each branch of the round takes one and returns one."""

    tables: list[Table]  # The mean of each bucket.
    small: list[jax.Array]  # The mean of each small leaf.
    buffers: BucketBuffers
    marks: list[Marks]  # For each bucket, what was sent. It is empty if no phase selects by mask.


class Round(NamedTuple):
    """One exchange of gradients, which joins the momentum rule to the compressors.

    Each phase of the ramp has a compressor, and a dense phase has None in its place. The phase
    depends on the step count, so the compiled program has a conditional branch for each.
    """

    buckets: list[Bucket]
    workers: Workers
    split: frozenset[str]  # The axes of a `shard_map` that split all these leaves.
    rule: Rule

    def run(
        self,
        grads: Flow,
        buffers: BucketBuffers,
        due: Mapping[LargestEntries | None, jax.Array | None],
    ) -> Outcome:
        """Run the round with the compressor that is due. If the step is skipped, send nothing.

        Args:
            grads: The gradients. Their tree is a pair: a list with the leaves of each bucket, and a
                list of the small leaves, which are not compressed.
            buffers: The buffers before the round.
            due: For each compressor, whether this step uses it. At most one flag is true, and None
                counts as true.
        """
        rows = lambda bucket, c: bucket.rows if c is None else c.rows(bucket, self.workers.size)
        # Start from the outcome of a skipped step, with tables large enough for any phase.
        has_ramp = len(due) > 1
        tables = [Table.zeros(b, max(rows(b, c) for c in due), has_ramp) for b in self.buckets]
        masked = {c: is_due for c, is_due in due.items() if c and c.by_mask}
        # If each branch of a ramp added the gradient itself, XLA would copy u and v in some of
        # them. So the gradient is added once, before the branches.
        is_accumulated = has_ramp or bool(masked)
        if is_accumulated:
            is_sparse_step = _any(is_due for c, is_due in due.items() if c)
            buffers = self._accumulated(grads, buffers, is_sparse_step)
        wire = next(iter(masked)).wire if masked else None  # All phases have the same format.
        marks = [] if wire is None else [Marks.none(b, wire) for b in self.buckets]
        small = list(map(zero_mean, grads.tree[1]))
        outcome = self._with_branch_types(Outcome(tables, small, buffers, marks))

        # The phases that select by mask and send a dense all-reduce share one branch. A phase that
        # gathers needs a separate branch, because the size of its message depends on its k.
        gathers = lambda c: any(c.gathers(b, self.workers.size) for b in self.buckets)
        mask_groups = [{c: is_due} for c, is_due in masked.items() if gathers(c)]
        if all_reduced := {c: is_due for c, is_due in masked.items() if not gathers(c)}:
            mask_groups.append(all_reduced)
        branches = [
            (_any(group.values()), functools.partial(self._send_by_mask, grads, group))
            for group in mask_groups
        ]
        if wire is not None:
            clear_sent = functools.partial(self._clear_marked, wire)
            if len(branches) > 1:
                # Clearing the sent entries is the same for all these branches, so it follows them.
                branches.append((_any(masked.values()), clear_sent))
            else:
                is_due, send = branches[0]
                branches = [(is_due, lambda before: clear_sent(send(before)))]
        exchange = functools.partial(self._dense_or_by_index, grads, is_accumulated)
        branches += [
            (is_due, functools.partial(exchange, c)) for c, is_due in due.items() if c not in masked
        ]
        if any(isinstance(is_due, Tracer) for is_due in due.values()):
            return xla.each_if(branches, outcome)
        # Outside jit, a conditional would be compiled anew on each call. The flags are known there,
        # so Python picks the branches.
        for is_due, branch in branches:
            outcome = branch(outcome) if is_due is None or is_due else outcome
        return outcome

    def _accumulated(
        self, grads: Flow, buffers: BucketBuffers, is_due: jax.Array | None
    ) -> BucketBuffers:
        """Add the gradients to the buffers of every leaf, if `is_due`."""
        pairs = zip(buffers, grads.values()[0], strict=True)
        return [
            [self.rule.accumulated(*x, is_due) for x in zip(*pair, strict=True)] for pair in pairs
        ]

    def _with_branch_types(self, outcome: Outcome) -> Outcome:
        """Mark the mesh axes over which each array varies, as all branches must do alike."""
        buffers, marks = self.workers.as_varying((outcome.buffers, outcome.marks))
        outcome = outcome._replace(buffers=buffers, marks=marks)
        return jax.tree.map(lambda x: varying_along(x, self.split), outcome)

    def _dense_or_by_index(
        self, grads: Flow, is_accumulated: bool, compressor: LargestEntries | None, before: Outcome
    ) -> Outcome:
        """The branch for a dense phase, or for a phase that selects by index.

        `before` has the buffers, and the tables that the means are written over.
        """
        large, small = grads.values()
        if compressor is None:
            sent = list(map(self._send_dense, self.buckets, large, before.buffers, before.tables))
        else:
            send = functools.partial(self._send_by_index, compressor)
            buffers = before.buffers
            if not is_accumulated:
                buffers = self._accumulated(grads, buffers, None)
            sent = list(map(send, self.buckets, buffers, before.tables))
        tables, buffers = [table for table, _ in sent], [pairs for _, pairs in sent]
        return self._with_branch_types(
            Outcome(tables, packed_mean(small, self.workers), buffers, before.marks)
        )

    def _send_by_index(
        self, compressor: LargestEntries, bucket: Bucket, buffers: list[Buffers], out: Table
    ) -> tuple[Table, list[Buffers]]:
        """Exchange the largest entries of one bucket. Return the mean and the new buffers."""
        table, kept = compressor.by_index(bucket, [v for _, v in buffers], out, self.workers)
        return table, _buffers_after_sending(buffers, kept)

    def _send_by_mask(
        self, grads: Flow, due: Mapping[LargestEntries, Any], before: Outcome
    ) -> Outcome:
        """The branch for phases that select by mask. `_clear_marked` then updates the buffers."""
        (first, _), *others = due.items()
        sent = []
        for bucket, buffers, out in zip(self.buckets, before.buffers, before.tables, strict=True):
            k = jnp.array(first.ks(bucket), jnp.int32)
            for compressor, is_due in others:
                k = jnp.where(is_due, np.array(compressor.ks(bucket), np.int32), k)
            sent.append(first.marked(bucket, [v for _, v in buffers], k, out, self.workers))
        tables, marks = [table for table, _ in sent], [bucket_marks for _, bucket_marks in sent]
        small = packed_mean(grads.values()[1], self.workers)
        return self._with_branch_types(Outcome(tables, small, before.buffers, marks))

    def _clear_marked(self, wire: Wire, sent: Outcome) -> Outcome:
        """Remove from the buffers the entries that `_send_by_mask` has sent."""
        rows = zip(self.buckets, sent.buffers, sent.marks, strict=True)
        left = [
            _buffers_after_sending(buffers, marks.kept(bucket, [v for _, v in buffers], wire))
            for bucket, buffers, marks in rows
        ]
        return self._with_branch_types(sent._replace(buffers=left))

    def _send_dense(
        self, bucket: Bucket, grads: list[jax.Array], buffers: list[Buffers], out: Table
    ) -> tuple[Table, list[Buffers]]:
        """Exchange all entries of one bucket. Return the mean and the new buffers."""
        buffers = [(u, self.rule.decayed(v)) for u, v in buffers]
        messages = list(map(self.rule.dense_message, buffers, grads))
        table = out.filled(messages).mean(self.workers)
        means = [table.leaf(start, g.shape) for start, g in zip(bucket.starts, grads, strict=True)]
        return table, list(map(self.rule.after_dense, buffers, means))


def _buffers_after_sending(buffers: list[Buffers], kept: list[Kept]) -> list[Buffers]:
    """The (u, v) of each leaf, without the entries that were sent."""
    pairs = zip(buffers, kept, strict=True)
    return [(None if u is None else leaf.cleared(u), leaf.residual) for (u, _), leaf in pairs]


def _any(flags: Iterable[Any]) -> Any:
    """Whether any of the flags, which may be traced, is true."""
    return functools.reduce(operator.or_, flags)


def zero_mean(like: jax.Array) -> jax.Array:
    """Zeros to stand in for a mean of `like`, typed as the same on all workers.

    `zeros_like` would copy the type of `like`, which says that it differs between workers.
    """
    return jnp.zeros(np.shape(like), wide_dtype(like))
