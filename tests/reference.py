"""The optimizers in NumPy float64, one leaf at a time, written from the papers.

Each takes the parameter and all its gradients, and returns the parameter after the last. Averages
are closed-form sums over the history, where the library runs recurrences.
"""

import numpy as np


def _average(start, history, decay):
    weights = (1 - decay) * decay ** np.arange(len(history) - 1, -1, -1.0)
    return decay ** len(history) * start + np.tensordot(weights, np.array(history), 1)


def sgd(p, grads, learning_rate, momentum=0.0, nesterov=False, weight_decay=0.0, start=0.0):
    seen = []
    for g in grads:
        seen.append(g + weight_decay * p)
        velocity = momentum ** len(seen) * start + _average(0, seen, momentum) / (1 - momentum)
        p = p - learning_rate * (seen[-1] + momentum * velocity if nesterov else velocity)
    return p


def adaptive(
    p,
    grads,
    learning_rate,
    *,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    weight_decay=0.0,
    decoupled=False,
    amsgrad=False,
    momentum_decay=None,
    start=(0, 0.0, 0.0),
):
    """Adam, or NAdam if `momentum_decay` is given. `start` is (count, first, second moment)."""
    done, m0, v0 = start
    seen, peak = [], v0
    for t, g in enumerate(grads, done + 1):
        rate = learning_rate(t - 1) if callable(learning_rate) else learning_rate
        seen.append(g if decoupled else g + weight_decay * p)
        m, v = _average(m0, seen, b1), _average(v0, np.abs(seen) ** 2, b2)
        peak = np.maximum(peak, v) if amsgrad else v
        if momentum_decay is None:
            direction = m / (1 - b1**t)
        else:
            mu = nadam_momenta(t + 1, b1, momentum_decay)
            direction = mu[-1] * m / (1 - mu.prod()) + (1 - mu[-2]) * seen[-1] / (
                1 - mu[:-1].prod()
            )
        shrink = 1 - rate * weight_decay if decoupled else 1
        p = shrink * p - rate * direction / (np.sqrt(peak / (1 - b2**t)) + eps)
    return p


def nadam_momenta(count, b1=0.9, momentum_decay=0.004):
    return b1 * (1 - 0.5 * 0.96 ** (momentum_decay * np.arange(1, count + 1)))
