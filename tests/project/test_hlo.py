"""The parser that the tests and benchmarks read compiled programs with."""

import jax
import jax.numpy as jnp
import pytest

from tools.hlo import Program, Shape


def test_it_reads_shapes_ops_and_the_computations_that_are_called():
    def fn(x, w, flag):
        return jax.lax.cond(flag, lambda: jax.lax.psum(x @ w, "x"), lambda: jnp.zeros((2, 5)))

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        fn, mesh=mesh, in_specs=(jax.P("x"), jax.P(), jax.P()), out_specs=jax.P()
    )
    program = Program.of(jax.jit(mapped).lower(jnp.ones((4, 3)), jnp.ones((3, 5)), True).compile())
    assert [(c.op, c.shapes, c.bytes) for c in program.collectives()] == [
        ("all-reduce", [Shape("f32", (2, 5), (0, 1))], 40)
    ]
    assert program.collectives(program.entry) == []
    assert program.matmul_dtypes() == [("f32", "f32")]
    (conditional,) = (i for i in program.instructions() if i.op == "conditional")
    assert len(program.called_by(conditional)) == 2


def test_text_that_is_no_program_is_refused():
    with pytest.raises(ValueError, match="no ENTRY"):
        Program(jax.jit(jnp.sin).lower(1.0).as_text())
