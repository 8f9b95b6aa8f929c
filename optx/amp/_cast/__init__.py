"""`auto_cast` traces a function, plans a dtype for each op, and runs the ops in those dtypes.

An op is one equation of the jaxpr. `source` picks the trace to work from, `needs` finds what the
readers of each value need from it, `plan` applies the table in `policy`, and `interpreter` runs the
result. To narrow a value is to cast it to half precision, and `low` in a name means the
half-precision dtype. An op that runs "as traced" keeps the dtypes of the original.
"""
