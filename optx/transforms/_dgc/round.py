"""One round of Deep Gradient Compression: every leaf's selection, and the workers' mean."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from optx._numerics import wide_dtype
from optx._protocol import Flow
from optx._settings import Scalar
from optx._workers import Workers
from optx.transforms._dgc.compression import bucket_entries, entries
from optx.transforms._dgc.exchange import (
    Bucket,
    Table,
    dense_mean,
    packed_mean,
    rows_needed,
    sparse_mean,
)
from optx.transforms._dgc.residual import Buffers, after_dense, built_up, dense_share, taken_out
from optx.transforms._dgc.select import largest
from optx.transforms._dgc.sparse import SparseGrad
from optx.transforms._dgc.wire import Wire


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
        # A conditional for each sparsity. In a single switch, XLA would copy all the buffers.
        for sparsity, now in due.items():
            outcome = _when(now, functools.partial(self._exchange, sparsity, grads), outcome)
        return outcome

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


def _when(due: jax.Array | None, change: Callable[[Outcome], Outcome], before: Outcome) -> Outcome:
    if isinstance(due, Tracer):
        return lax.cond(due, change, lambda same: same, before)
    return change(before) if due is None or due else before  # Outside jit, compile nothing anew.
