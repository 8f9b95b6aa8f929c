"""One round of Deep Gradient Compression: every leaf's selection, and the workers' mean."""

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
from optx._base.numerics import wide_dtype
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
    held: list[list[Buffers]]  # For each bucket, the buffers of its leaves.


class Round(NamedTuple):
    buckets: list[Bucket]
    workers: Workers
    wire: Wire
    momentum: Scalar
    nesterov: bool

    def run(
        self, grads: Flow, held: list[list[Buffers]], due: Mapping[float, jax.Array | None]
    ) -> Outcome:
        """Exchange at the sparsity that is due. If none is, select nothing and send nothing.

        `grads` holds a pair: the leaves of each bucket, and the small leaves. In `due`, None
        stands for true.
        """
        tables = [Table.zeros(b, max(self._rows(b, level) for level in due)) for b in self.buckets]
        outcome = Outcome(tables, list(map(zero_mean, grads.tree[1])), self.workers.own(held))
        branches = [(now, functools.partial(self._exchange, s, grads)) for s, now in due.items()]
        if any(isinstance(now, Tracer) for now in due.values()):
            return xla.at_most_one_of(branches, outcome)
        # Outside jit a conditional would be compiled anew on each call, so Python picks the branch.
        return next((branch(outcome) for now, branch in branches if now is None or now), outcome)

    def _rows(self, bucket: Bucket, sparsity: float) -> int:
        return rows_needed(bucket, bucket_entries(bucket, sparsity), self.wire, self.workers.size)

    def _exchange(self, sparsity: float, grads: Flow, idle: Outcome) -> Outcome:
        large, small = grads.values()
        send = functools.partial(self._sparse, sparsity) if sparsity else self._dense
        sent = [send(*args) for args in zip(self.buckets, large, idle.held, strict=True)]
        return Outcome(
            [table.within(room) for (table, _), room in zip(sent, idle.tables, strict=True)],
            packed_mean(small, self.workers),
            [self.workers.own(buffers) for _, buffers in sent],
        )

    def _sparse(
        self, sparsity: float, bucket: Bucket, grads: list[jax.Array], held: list[Buffers]
    ) -> tuple[Table, list[Buffers]]:
        rule = self.momentum, self.nesterov
        held = [built_up(b, g, *rule) for b, g in zip(held, grads, strict=True)]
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
    """Zeros that all workers share. `zeros_like` would be typed as each worker's own."""
    return jnp.zeros(np.shape(like), wide_dtype(like))
