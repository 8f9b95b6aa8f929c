"""Everything that is needed because a stage may come from another library. Such a stage is foreign.

A foreign stage knows nothing of skipped steps, and declares no bound on its results.

- `adapter` makes a `Stage` of its `init` and `update`.
- `trial` runs it once before the verdict, and `faults` collects what went wrong in that run.
- `select_first` rewrites its program so that the state is kept in place on a skipped step.
- `good_inputs` keeps a skipped step's values out of its loops and callbacks.
- `withheld` stops it from using an extra argument that would be wrong where it stands.
- `hidden` checks those of our stages that a foreign wrapper holds.
- `behaviour` lists what is known about particular stages of optax's.
"""
