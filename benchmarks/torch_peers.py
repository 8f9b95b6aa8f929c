"""The same work in torch, on the device that JAX uses. Each runner is None if torch cannot run."""

import importlib.util
import time

import jax
import numpy as np

from benchmarks.steps import SCALE, gradients
from benchmarks.trees import random_tree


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


def release_memory():
    if _device() == "cuda":
        import torch

        torch.cuda.empty_cache()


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


def training_step(params, batch, heads):
    """A whole step of `models.transformer_loss`, under torch's autocast to float16."""
    if not _device():
        return None
    import torch

    params = jax.tree.map(torch.Tensor.requires_grad_, _tensors(params))
    leaves, batch = jax.tree.leaves(params), [x.long() for x in _tensors(batch)]
    scaler, step = _guarded_adam(leaves)

    def work():
        for leaf in leaves:
            leaf.grad = None
        with torch.autocast(_device(), torch.float16):
            loss = transformer_loss(params, batch, heads)
        scaler.scale(loss).backward()
        step()

    return _runner(work)


def transformer_loss(params, batch, heads):
    """The model of `models.transformer_loss`, with torch's own fused attention and norms."""
    from torch.nn import functional

    dense = lambda layer, x: functional.linear(x, layer["w"].T, layer["b"])
    norm = lambda layer, x: functional.layer_norm(x, x.shape[-1:], layer["scale"], layer["shift"])
    tokens, labels = batch
    x = params["embed"][tokens] + params["position"][: tokens.shape[1]]
    for block in params["blocks"]:
        qkv = dense(block["qkv"], norm(block["norm1"], x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in qkv)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(block["out"], mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(dense(block["up"], norm(block["norm2"], x)), approximate="tanh")
        x = x + dense(block["down"], hidden)
    logits = norm(params["norm"], x) @ params["embed"].T
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
