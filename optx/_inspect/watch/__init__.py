"""Run a function with a few scalars read off its intermediate values, for `diagnose` and `ranges`.

- `subject` traces the function, and notes which values each value is computed from.
- `readings` defines the scalars.
- `watcher` runs the function on the device, and collects the scalars into one vector, the log.
- `marks` finds the places where a chain decides whether to skip the step.
- `blame` follows each inf or NaN through the log of one run, on the host.
- `search` chooses the values to read, and repeats the run until the origin of the fault is certain.
"""
