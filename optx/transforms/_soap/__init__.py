"""SOAP. `stage` has the transform, `bases` the rule for matrices, and `state` their storage."""
