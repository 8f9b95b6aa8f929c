"""Deep Gradient Compression. Start with `round`, for a worked example, and then `stage`."""
