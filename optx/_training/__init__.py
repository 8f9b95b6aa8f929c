"""Whole training steps, built from transforms and mixed precision."""
