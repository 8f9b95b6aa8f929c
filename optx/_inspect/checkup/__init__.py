"""`checkup`, which says why a run that skips no steps trains badly.

`measure` runs the halves of a step on the devices, and `programs` reads their jaxprs. The judges in
`gradients` and `updates` decide what to measure next and what it means, and `wording` says it.
"""
