"""The ways to look at a run: `explain`, `diagnose`, `ranges` and `metrics`."""
