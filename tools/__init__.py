"""Tooling that the tests and the benchmarks share. It is no part of the installed package."""
