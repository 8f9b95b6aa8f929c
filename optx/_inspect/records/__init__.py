"""The parts of `explain`, which puts the skip records in a state into words.

- `holders` finds each optimizer's state in a tree, and the parameters that belong to it.
- `groups` describes one optimizer's state, which may cover a batch of runs or several workers.
- `one_run` describes a single skip record, with the causes and remedies that `causes` lists.
- `spoiled` finds the arrays that are not finite, and that no skip can protect.
"""
