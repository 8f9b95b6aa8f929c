"""Physics-informed networks: two differential equations whose solutions are known.

A network of three hidden layers of 48 maps a point of the unit square to the solution there. Its
loss is the equation's residual on fresh random points, plus the error on the boundary.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

SIZES = 2, 48, 48, 48, 1
INSIDE, ON_EDGE = 128, 32  # The points of one step.


def init(key):
    glorot, keys = jax.nn.initializers.glorot_normal(), jax.random.split(key, len(SIZES) - 1)
    shapes = itertools.pairwise(SIZES)
    return [(glorot(k, (a, b)), jnp.zeros(b)) for k, (a, b) in zip(keys, shapes, strict=True)]


def network(layers, x, y):
    h = jnp.stack([2 * x - 1, 2 * y - 1], -1)
    for w, b in layers[:-1]:
        h = jnp.tanh(h @ w + b[None])
    return (h @ layers[-1][0] + layers[-1][1][None])[:, 0]


def slope(f):
    """The derivative of a function that acts on each point separately."""
    return lambda z: jax.jvp(f, (z,), (jnp.ones_like(z),))[1]


def curvatures(u, x, y):
    return slope(slope(lambda x: u(x, y)))(x), slope(slope(lambda y: u(x, y)))(y)


class Equation(NamedTuple):
    solution: Callable
    residuals: Callable  # The mean square of the equation's, and that of the conditions'.

    def loss(self, layers, key):
        inside, edges = self.residuals(
            lambda x, y: network(layers, x, y), *jax.random.uniform(key, (2, INSIDE))
        )
        return 0.01 * inside + 10 * edges

    def error(self, layers):
        """The distance to the solution over the solution's norm, on a grid of 64 x 64."""
        x, y = (axis.ravel() for axis in jnp.meshgrid(*[jnp.linspace(0, 1, 64)] * 2))
        exact = self.solution(x, y)
        return jnp.linalg.norm(network(layers, x, y) - exact) / jnp.linalg.norm(exact)


def _string(t, x):
    return sum(jnp.sin(k * jnp.pi * x) * jnp.cos(2 * k * jnp.pi * t) / k for k in (1, 2))


def _wave(u, t, x):
    """u_tt = 4 u_xx, for a string that is fixed at both ends and starts at rest."""
    u_tt, u_xx = curvatures(u, t, x)
    t, x, zero = t[:ON_EDGE], x[:ON_EDGE], jnp.zeros(ON_EDGE)
    start = (u(zero, x) - _string(zero, x)) ** 2 + 0.1 * slope(lambda t: u(t, x))(zero) ** 2
    ends = u(t, zero) ** 2 + u(t, zero + 1) ** 2
    return jnp.mean((u_tt - 4 * u_xx) ** 2), jnp.mean(start + ends)


def _membrane(x, y):
    return jnp.sin(jnp.pi * x) * jnp.sin(4 * jnp.pi * y)


def _helmholtz(u, x, y):
    """u_xx + u_yy + u = f, with u = 0 on the boundary."""
    residual = sum(curvatures(u, x, y)) + u(x, y) - (1 - 17 * jnp.pi**2) * _membrane(x, y)
    x, y, zero = x[:ON_EDGE], y[:ON_EDGE], jnp.zeros(ON_EDGE)
    edges = sum(u(x, side) ** 2 + u(side, y) ** 2 for side in (zero, zero + 1))
    return jnp.mean(residual**2), jnp.mean(edges)


EQUATIONS = {"Wave": Equation(_string, _wave), "Helmholtz": Equation(_membrane, _helmholtz)}
