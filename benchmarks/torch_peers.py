"""The same work in torch, on the device that JAX uses. Each runner is None if torch cannot run."""

import importlib.util
import time

import jax
import numpy as np

from benchmarks import card
from benchmarks.steps import SCALE, gradients
from benchmarks.trees import random_tree, size


def _device():
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if jax.default_backend() == "cpu":
        return "cpu"
    return "cuda" if torch.cuda.is_available() else None


def _tensors(tree):
    import torch

    return jax.tree.map(lambda x: torch.tensor(np.array(x), device=_device()), tree)


def _runner(work, reset=lambda: None):
    """`work`, in a form that waits for the device. `reset` runs between the timed calls."""
    import torch

    wait = torch.cuda.synchronize if _device() == "cuda" else lambda: None

    def run():
        work()
        wait()

    def cleanup():
        reset()
        wait()
        time.sleep(0.02)  # Its threads spin for a while, which would be charged to the next rival.

    run.cleanup = cleanup
    return run


def _guarded_adam(params):
    """Fused Adam under a GradScaler, with a clip. Returns the scaler, and a function that steps."""
    import torch

    optimizer = torch.optim.Adam(params, 1e-3, fused=True)
    scaler = torch.amp.GradScaler(_device(), init_scale=SCALE)
    scaler.scale(torch.ones((), device=_device()))  # It makes its state on first use.

    def step():
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return scaler, step


def optimizer_step(shapes):
    if not _device():
        return None
    params = [x.requires_grad_() for x in _tensors(random_tree(shapes, scale=0.02))]
    grads = _tensors(gradients(shapes))
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()

    def refill():  # torch unscales in place, and would soon be timed on subnormals.
        for param, grad in zip(params, grads, strict=True):
            param.grad.copy_(grad)

    return _runner(_guarded_adam(params)[1], refill)


def top_k(x, k):
    if not _device():
        return None
    tensor = _tensors(x)
    return _runner(lambda: tensor[tensor.abs().topk(k, sorted=False).indices])


def _timed(make):
    """A function from shapes to the milliseconds of the work that `make` returns for them."""

    def timed(shapes):
        if not _device():
            return None
        import torch

        def tensors(shapes):
            params = [0.02 * torch.randn(shape, device=_device()) for shape in shapes]
            for param in params:
                param.grad = 0.01 * torch.randn_like(param)
            return params

        wait = torch.cuda.synchronize if _device() == "cuda" else lambda: None
        return card.milliseconds(make(torch, tensors, shapes), wait)

    return timed


@_timed
def adamw_ms(torch, tensors, shapes):
    optimizer = torch.optim.AdamW(params := tensors(shapes), fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


@_timed
def muon_ms(torch, tensors, shapes):
    return torch.optim.Muon(tensors(shapes), 0.02, weight_decay=0).step


@_timed
def top_k_ms(torch, tensors, shapes):
    (x,) = tensors([(size(shapes),)])
    return lambda: x[x.abs().topk(len(x) // 1000, sorted=False).indices]
