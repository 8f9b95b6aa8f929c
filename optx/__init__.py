"""Optimizer transforms for JAX that skip a bad step whole."""

__version__ = "0.1.0"
