"""`auto_cast` traces a function, plans a dtype for each op, and runs the ops in those dtypes.

The work is done in this order:

- `source` traces the function, and `program` flattens the trace into a list of ops.
- `needs` and `distances` find the values that must not be rounded.
- `plan` gives each op a dtype, which `choice` takes from the tables in `policy`.
- `interpreter` runs the planned program, and `casting` runs each single op.

These words are used throughout:

- An op is one equation of a jaxpr. Its bodies are the jaxprs inside it, such as a loop's step.
- To narrow a value is to cast it to half precision, and to widen it is to cast it to float32. In a
  name, `low` means the half-precision dtype.
- A value is marked `wide` if half precision could damage it, so arithmetic on it stays in float32.
- An op runs "as traced" if it keeps the dtypes of the trace, which usually has float32 arguments.
  It runs "as written" if it has the dtypes that it would have without `auto_cast`.
"""
