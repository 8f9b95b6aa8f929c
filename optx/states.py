"""The one home under which pickle records the classes of optimizer state.

A pickle holds the module and the name of each class in it. Every state class gives this module as
its own, wherever it is defined, so that the package can be rearranged without breaking saved files.
"""

import sys

from optx._base.state_classes import BY_NAME as _BY_NAME

# Pickles of version 1 name the modules that defined the classes then. These have moved since.
_MOVED = (
    "optx._guard",
    "optx._protocol",
    "optx._report",
    "optx.transforms._dgc.sparse",
    "optx.transforms._formats",
)
sys.modules.update(dict.fromkeys(_MOVED, sys.modules[__name__]))


def __getattr__(name: str) -> type:
    if name not in _BY_NAME:
        raise AttributeError(
            f"optx has no state class named {name!r}. If you are loading a pickle, it was saved by "
            "a newer release, or it holds a transform, which must be built again instead."
        )
    return _BY_NAME[name]


def __dir__() -> list[str]:
    return sorted(_BY_NAME)
