"""`convert_state`, which lets a run continue under another transform.

`parts` splits the old and the new state by stage. `matching` finds the old array from which each
new one continues, and `values` converts it. `rounds` repeats this for the workers of `local_steps`.
"""
