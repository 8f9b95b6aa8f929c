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
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base import xla
from optx._base.checks import Scalar
from optx._base.numerics import varying_along, wide_dtype
from optx._core.protocol import Flow
from optx._exchange.mean import (
    Bucket,
    Table,
    dense_mean,
    packed_mean,
    rows_needed,
    sparse_mean,
)
from optx._exchange.sparse import SparseGrad
from optx._exchange.top_k import largest
from optx._exchange.wire import Wire
from optx._exchange.workers import Workers
from optx.transforms._dgc.compression import bucket_entries, entries
from optx.transforms._dgc.residual import Buffers, after_dense, built_up, dense_share, taken_out


class Outcome(NamedTuple):
    tables: list[Table]  # The mean of each bucket.
    small: list[jax.Array]  # The mean of each small leaf.
    held: list[list[Buffers]]  # For each bucket, the (u, v) of each of its leaves.


class Round(NamedTuple):
    buckets: list[Bucket]
    workers: Workers
    split: frozenset[str]  # The axes of a `shard_map` that split all these leaves.
    wire: Wire
    momentum: Scalar
    nesterov: bool

    def run(
        self, grads: Flow, held: list[list[Buffers]], due: Mapping[float, jax.Array | None]
    ) -> Outcome:
        """Run the round at the sparsity that is due. If the step is skipped, send nothing.

        Args:
            grads: Its tree is a pair: the leaves of each bucket, and the small leaves, which are
                not compressed.
            held: For each bucket, the (u, v) of each of its leaves.
            due: For each sparsity, whether this step uses it. At most one flag is true, and None
                counts as true.
        """
        # Start from the outcome of a skipped step, with tables large enough for any sparsity.
        tables = [
            Table.zeros(b, max(self._rows(b, sparsity) for sparsity in due)) for b in self.buckets
        ]
        outcome = Outcome(tables, list(map(zero_mean, grads.tree[1])), self.workers.own(held))
        outcome = self._per_shard(outcome)
        branches = [(now, functools.partial(self._exchange, s, grads)) for s, now in due.items()]
        if any(isinstance(now, Tracer) for now in due.values()):
            return xla.at_most_one_of(branches, outcome)
        # Outside jit a conditional would be compiled anew on each call, so Python picks the branch.
        return next((branch(outcome) for now, branch in branches if now is None or now), outcome)

    def _per_shard(self, outcome: Outcome) -> Outcome:
        return jax.tree.map(lambda x: varying_along(x, self.split), outcome)

    def _rows(self, bucket: Bucket, sparsity: float) -> int:
        return rows_needed(bucket, bucket_entries(bucket, sparsity), self.wire, self.workers.size)

    def _exchange(self, sparsity: float, grads: Flow, idle: Outcome) -> Outcome:
        """The branch for one sparsity. `idle` has the old buffers, and the shapes to return."""
        large, small = grads.values()
        send = functools.partial(self._sparse, sparsity) if sparsity else self._dense
        sent = [send(*args) for args in zip(self.buckets, large, idle.held, strict=True)]
        outcome = Outcome(
            [table.within(room) for (table, _), room in zip(sent, idle.tables, strict=True)],
            packed_mean(small, self.workers),
            [self.workers.own(buffers) for _, buffers in sent],
        )
        return self._per_shard(outcome)

    def _sparse(
        self, sparsity: float, bucket: Bucket, grads: list[jax.Array], held: list[Buffers]
    ) -> tuple[Table, list[Buffers]]:
        rule = self.momentum, self.nesterov
        held = [built_up(b, g, *rule) for b, g in zip(held, grads, strict=True)]
        # Leaves of one size have the same k, so they are selected from as one group.
        groups = [list(g) for _, g in itertools.groupby((v.ravel() for _, v in held), jnp.size)]
        ks = tuple(entries(group[0].size, sparsity) for group in groups)
        chosen = [indices for rows in largest(groups, ks) for indices in jnp.unstack(rows)]
        taken = [taken_out(b, i, self.wire) for b, i in zip(held, chosen, strict=True)]
        own = SparseGrad(
            jnp.concatenate([i + start for i, start in zip(chosen, bucket.starts, strict=True)]),
            jnp.concatenate([values for _, values in taken]),
        )
        return sparse_mean(bucket, own, self.wire, self.workers), [b for b, _ in taken]

    def _dense(
        self, bucket: Bucket, grads: list[jax.Array], held: list[Buffers]
    ) -> tuple[Table, list[Buffers]]:
        rule = self.momentum, self.nesterov
        shares = [dense_share(b, g, *rule) for b, g in zip(held, grads, strict=True)]
        table = dense_mean(shares, self.workers)
        means = [table.leaf(start, g.shape) for start, g in zip(bucket.starts, grads, strict=True)]
        return table, [after_dense(b, mean, *rule) for b, mean in zip(held, means, strict=True)]


def zero_mean(like: jax.Array) -> jax.Array:
    """Zeros typed as shared by all workers, as a mean is. `zeros_like` would make them varying."""
    return jnp.zeros(np.shape(like), wide_dtype(like))
