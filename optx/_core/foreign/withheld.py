"""An extra argument that a stage is given but must not use, since its value would be wrong there.

Whether another library's stage uses an argument does not show in its signature, as `optax.chain`
accepts any. So the stage gets a stand-in, which it may pass on or ignore, and which raises an
error on any use.
"""

import dataclasses
from typing import Any, NoReturn

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Withheld:
    """A stand-in that raises `error` on any use. It has no leaves, so it can pass through `jit`."""

    error: str

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self.error)

    __array__ = __bool__ = __call__ = __float__ = __getattr__ = __getitem__ = __iter__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = refuse
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
