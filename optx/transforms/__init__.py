"""Optimizers, clipping and grouping. Their public names are exported from `optx`."""
