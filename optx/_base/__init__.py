"""Helpers for trees, numbers and argument checks, and the workarounds for XLA."""
