"""What a judge hands to `wording`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np


class Finding(NamedTuple):
    """Something that was seen. `wording.CAUSES` says whether it is a fault, and of what kind."""

    cause: str
    rows: np.ndarray  # A bool for each row that trains.
    figures: Mapping[str, float | str] = MappingProxyType({})


def share(sizes: np.ndarray, rows: np.ndarray, among: np.ndarray) -> float:
    """The share of the entries in the rows `among` that lie in `rows`."""
    return sizes[rows & among].sum() / max(sizes[among].sum(), 1)


def norm(by_row: np.ndarray, rows: np.ndarray | slice = slice(None)) -> float:
    """The norm over several rows, from the norm of each."""
    return float(np.linalg.norm(by_row[rows]))
