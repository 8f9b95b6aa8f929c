"""Deep Gradient Compression. `stage` is the transform, and `round` one exchange."""
