"""Workarounds for what XLA's compilers do. Each is a plain operation, written in an odd way.

Each docstring gives the plain operation, and what goes wrong with it. `test_xla.py` puts the plain
operation in the workaround's place, and so shows whether this version of jax still needs it.
Call these as `xla.name(...)`, so that readers can spot them and that test can replace them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer, eval_jaxpr

from optx._base.numerics import keep, stacked, varying_axes, widen
from optx._base.trees import Tree, map_together

T = TypeVar("T")

# A CPU fuses a reduction with the arithmetic before it only over an axis of at most this length.
# Over a longer axis, it first writes the result of that arithmetic to memory.
LONGEST_FUSED_AXIS = 32

_MANY_LEAVES = 32  # With fewer, one more kernel would cost more than it saves.
_PINNED = jnp.float16, jnp.bfloat16, jnp.float32
_PACKED = jnp.float32, jnp.int32, jnp.int8, jnp.bool


# The first workarounds keep results right.


def pinned(tree: Tree) -> Tree:
    """`tree`, in a form that makes every reader of a leaf see the same value on a GPU.

    The GPU compiler deletes a cast to half precision that is cast back, and decides that reader by
    reader. So the guard could see a finite float32 value where a later stage sees a float16 inf.
    A `reduce_precision` to the leaf's own precision prevents that, and is then compiled away.
    """
    return map_together(_pinned, lambda x: isinstance(x, Tracer) and x.dtype in _PINNED, tree)


@jax.jit
def _pinned(leaves: list[jax.Array]) -> list[jax.Array]:
    pin = lambda x: lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    return lax.platform_dependent(leaves, cpu=list, default=lambda xs: list(map(pin, xs)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(x: jax.Array, half: Any) -> jax.Array:
    """`x.astype(half).astype(float32)`, which the GPU compiler would delete in that form."""
    if half == jnp.bfloat16:
        return lax.reduce_precision(x, 8, 7)
    # For any other dtype, `reduce_precision` would flush the subnormals to zero.
    return widen((pinned if half == jnp.float16 else lax.optimization_barrier)(x.astype(half)))


@rounded.defjvp
def _rounded_jvp(half: Any, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    # The derivative is not rounded, since float16 would flush a small one to zero.
    return rounded(*primals, half), *tangents


def keep_bfloat16(ok: jax.Array | None, new: jax.Array, old: jax.Array) -> jax.Array:
    """`keep(ok, new, old)`. Under jax 0.10, a CPU's bfloat16 select changes the bits of a NaN."""
    return lax.bitcast_convert_type(keep(ok, _bits(new), _bits(old)), jnp.bfloat16)


# The next ones save memory, or passes over it.


def materialized_on_cpu(x: jax.Array) -> jax.Array:
    """`x`, written to memory once. A CPU kernel has one output, so each reader would compute `x`.

    jax 0.10 ignores this request, which costs time and scratch memory, but changes no result.
    """
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def materialized_indices(x: jax.Array) -> jax.Array:
    """`x`, written to memory once. XLA would repeat its arithmetic in every gather that reads it.

    XLA never fuses a scatter into its readers, and this holds on every device and version.
    """
    everywhere = jnp.arange(x.size, dtype=jnp.int32)
    return set_in_place(jnp.zeros(x.size, x.dtype), everywhere, x.ravel()).reshape(x.shape)


def unmerged(tree: Tree) -> Tree:
    """`tree`, such that XLA does not merge a computation on it with an earlier computation.

    If XLA merges two equal computations, the first result stays in memory until the second is due.
    If it merges a sum of partial sums into one sum, that sum can no longer share a kernel with
    other reductions.
    """
    is_large = lambda x: isinstance(x, Tracer) and x.ndim
    return jax.tree.map(lambda x: lax.optimization_barrier(x) if is_large(x) else x, tree)


def unhoisted(x: T, changing: jax.Array) -> T:
    """`x`, such that arithmetic on it stays in the loop in which `changing` changes.

    XLA would do that arithmetic once, before the loop, and keep a result as large as `x` in memory.
    """
    return lax.optimization_barrier((x, changing))[0]


def fused_reduction(combine: Callable[..., jax.Array], x: jax.Array, axis: int) -> jax.Array:
    """The sum or the maximum of `abs(x)` along a short axis, for `jnp.add` or `jnp.maximum`.

    A CPU hands a plain sum or maximum to a library, and first writes its operand to memory. That is
    a float32 copy of a half-precision leaf. XLA does not recognize this form, so it fuses it.
    With an `abs` around the running total too, the kernel would take five times as long.
    """
    disguised = lambda total, value: combine(total, jnp.abs(value))
    return lax.reduce(jnp.abs(x), np.zeros((), x.dtype), disguised, (axis,))


def largest_byte(x: jax.Array) -> jax.Array:
    """`x.max()`, for integers in [0, 255].

    A CPU writes the operand of a maximum to memory first, and as bytes it takes less room.
    """
    return x.astype(jnp.uint8).max(initial=0)


def weighted_square(weight: jax.Array, x: jax.Array) -> jax.Array:
    """`weight * abs(x)**2`.

    In the plain form, XLA would compute the square once for this and for the guard's norm, and keep
    it in memory between the two.
    """
    return (weight * x * x.conj()).real


def weighted_sum(weight: jax.Array, state: jax.Array, x: jax.Array) -> jax.Array:
    """`weight * (state + x)`.

    In the plain form, a second reader of the result would compute it again, from a copy of `state`.
    """
    return weight * state + weight * x


def set_in_place(x: jax.Array, indices: jax.Array, values: jax.Array | float) -> jax.Array:
    """`x.ravel().at[indices].set(values).reshape(x.shape)`, for indices that ascend.

    XLA does not update a buffer in place through a reshape, so this indexes `x` in its own shape.
    """
    inner = []
    for length in map(np.int32, x.shape[:0:-1]):
        inner.insert(0, lax.rem(indices, length))
        indices = lax.div(indices, length)
    slots = jnp.atleast_1d(x).at[(indices, *inner)]
    return slots.set(
        values,
        indices_are_sorted=True,
        unique_indices=True,
        mode="promise_in_bounds",
        wrap_negative_indices=False,
    ).reshape(x.shape)


def zeros_after(x: jax.Array) -> jax.Array:
    """`zeros_like(x)` for a finite `x`, computed after `x`.

    Constant zeros could be written before the last read of the buffer that they replace. To be
    safe from that, XLA would copy the buffer.
    """
    return x - x


def ordered_after(x: jax.Array, earlier: jax.Array) -> jax.Array:
    """`x`, available only once `earlier` is, which must not be negative.

    A CPU gives separate scratch buffers to computations that it is free to run at the same time.
    """
    return jnp.where(earlier < 0, 0, x)


def overwriting(new: jax.Array, old: jax.Array, count: jax.Array) -> jax.Array:
    """`new`, for a field of the state whose `old` value nothing else reads. `count` is any count.

    jit drops an input that is not read. Its donated buffer is then missing, so each later scalar of
    the state is paired with another's buffer, and all of them are copied.
    """
    return jnp.where(count < 0, old, new)


def each_if(branches: Sequence[tuple[Any, Callable[[T], T]]], operand: T) -> T:
    """`operand`, passed in turn through each of the branches whose flag is true.

    In a `lax.switch`, jax 0.10 would copy every buffer. In a conditional each, it works in place.
    The last branch is taken to be the usual one.
    """
    *rare, (flag, branch) = branches
    for pair in rare:
        operand = rare_branch(*pair, operand)
    return lax.cond(flag, branch, lambda same: same, operand)


def rare_branch(flag: jax.Array, branch: Callable[[T], T], operand: T) -> T:
    """`lax.cond(flag, branch, lambda same: same, operand)`, which costs nothing if `flag` is false.

    In a plain conditional, a GPU would copy the operand in the branch that does nothing, unless
    `branch` only scatters into it. This is a loop that runs once or not at all, and so has no such
    branch.
    """
    leaves, structure = jax.tree.flatten(operand)
    traced = jax.make_jaxpr(lambda *xs: jax.tree.leaves(branch(structure.unflatten(xs))))(*leaves)
    run = functools.partial(eval_jaxpr, traced.jaxpr)

    @jax.custom_jvp
    def looped(flag: jax.Array, consts: list[Any], leaves: list[Any]) -> list[Any]:
        turn = lambda carry: (jnp.zeros_like(flag), run(consts, *carry[1]))
        return lax.while_loop(lambda carry: carry[0], turn, (flag, leaves))[1]

    # A loop like this cannot be differentiated in reverse, so derivatives take the conditional.
    plain = lambda flag, consts, xs: lax.cond(flag, lambda: run(consts, *xs), lambda: xs)
    looped.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return structure.unflatten(looped(flag, traced.consts, leaves))


def in_one_kernel(tree: T) -> T:
    """`tree`, with its scalars computed side by side as one vector on a GPU.

    A GPU would launch a kernel for each, since it merges only kernels that read a common array.
    """
    is_scalar = lambda x: isinstance(x, Tracer) and not x.ndim and x.dtype in _PACKED
    fits = lambda x: is_scalar(x) and not varying_axes(x)  # It would make the others vary too.
    return map_together(lambda xs: _through_a_vector(xs) if len(xs) > 1 else xs, fits, tree)


@jax.custom_jvp
@jax.jit
def _through_a_vector(scalars: list[jax.Array]) -> list[jax.Array]:
    convert = lambda x, dtype: (
        lax.bitcast_convert_type(x, dtype) if jnp.float32 in (x.dtype, dtype) else x.astype(dtype)
    )

    def packed(scalars: list[jax.Array]) -> list[jax.Array]:
        # The bits are flipped and flipped back, as XLA merges no kernels that only take a slice.
        vector = lax.optimization_barrier(~stacked(convert(x, jnp.int32) for x in scalars))
        return [convert(~vector[i], x.dtype) for i, x in enumerate(scalars)]

    return lax.platform_dependent(scalars, cpu=list, default=packed)


@_through_a_vector.defjvp
def _through_a_vector_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    return _through_a_vector(*primals), *tangents


# The next ones save compile time.


def hide_constant(values: T, count: jax.Array) -> T:
    """`values`, such that no kernel that reads them is told what they are. `count` is any count.

    XLA compiles equal kernels only once, but a different constant in each would prevent that. A CPU
    ignores a barrier under jax 0.10, so there the values come out of a conditional.
    """
    never = lambda: jax.tree.map(jnp.zeros_like, values)
    on_cpu = lambda: lax.cond(count < 0, never, lambda: values)
    return lax.platform_dependent(cpu=on_cpu, default=lambda: lax.optimization_barrier(values))


def computed_once(small: T, leaves: int) -> T:
    """`small`, hidden from XLA's optimizations if the number of `leaves` that use it is large.

    This saves compile time in two cases. If many leaves read a value, the GPU compiler considers
    fusing it into all of them again after each fusion in any one, which is quadratic in the leaves.
    If a vector is gathered from many leaves, the compiler moves its reshape back and forth up to
    its limit of rounds, with a pass over the whole program each time.
    """
    if leaves < _MANY_LEAVES:
        return small
    return map_together(lax.optimization_barrier, lambda x: isinstance(x, Tracer), small)


def unfolded(x: jax.Array) -> jax.Array:
    """`x`, which XLA then does not take for a constant, even if it is all zeros.

    It would evaluate a reduction of a constant while it compiles, which takes seconds for a leaf.
    """
    return x * lax.optimization_barrier(np.ones((), x.dtype))


# The last one only saves time on a CPU.


def unless_one(compute: Callable[[jax.Array | None], T], gain: jax.Array) -> T:
    """`compute(gain)`, or `compute(None)` if `gain` is 1, as it nearly always is.

    On a CPU, multiplying the operand of a sum by the gain takes time, and a conditional takes none.
    """
    return lax.cond(gain > 1, compute, lambda _: compute(None), gain)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
