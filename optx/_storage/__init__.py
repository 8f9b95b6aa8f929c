"""Formats that store optimizer state in fewer bits, and a way to list the arrays of a state."""
