"""The classes of optimizer state by their names, which is how a pickle finds them."""

import sys

from optx._base.state_classes import BY_NAME as _BY_NAME
from optx._base.state_classes import named as __getattr__  # noqa: F401
from optx._base.state_classes import unpickled as unpickled

# Pickles of release 0.1 name the modules that defined the classes then. These have moved since.
_MOVED = "optx._guard", "optx._protocol", "optx.transforms._formats"
sys.modules.update(dict.fromkeys(_MOVED, sys.modules[__name__]))


def __dir__() -> list[str]:
    return sorted(_BY_NAME)
