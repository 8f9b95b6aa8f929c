"""What a stage declares about its role in a transform. `placement` has the rules that read this."""

import enum
from typing import NamedTuple


class Passes(enum.Enum):
    """Which gradients a wrapper passes on to each stage that it holds."""

    ALL = enum.auto()  # Its stages run in a row, on every leaf and on every step.
    SOME_STEPS = enum.auto()  # As `accumulate` does.
    SOME_LEAVES = enum.auto()  # As `partition` does.


class Applies(enum.IntEnum):
    """What a stage does to turn gradients into an update. A higher value does more."""

    NOTHING = 0
    FACTOR = 1  # It multiplies by a number that is known to be positive.
    UNKNOWN = 2  # It may apply the learning rate, as any other factor or a foreign stage may.
    RATE = 3  # It applies a learning rate.
    # It is a whole optimizer of ours, so its result is the update even without a chain.
    OPTIMIZER = 4


class Placement(NamedTuple):
    """The facts that decide where a stage may stand. The defaults let it stand anywhere.

    Attributes:
        passes: What a wrapper passes on to its stages. None for any other stage.
        applies: Whether the stage applies a rate or a factor.
        decays: Whether it adds a multiple of the weights, which a later rate must subtract.
        follows_weights: Whether it must see the full weights, once for each update.
        last: If no stage may follow it, the reason and the remedy, for the error.
        unique: The name of something that it provides, which no stage inside it may provide too.
        observes: Whether it only records values, which are the same on all workers.
        counts: Whether its state is at most a count of steps, which is the same on all workers.
        exchanges: Whether it turns each worker's gradient into one that all workers share.
        axis_name: The mesh axis of those workers. None if there is a single worker.
        takes_norms: Whether it sums over a leaf, and so must know of any shards.
        shard_axes: The axes of a `shard_map` that split the parameters, if it names them.
    """

    passes: Passes | None = None
    applies: Applies = Applies.NOTHING
    decays: bool = False
    follows_weights: bool = False
    last: str | None = None
    unique: str | None = None
    observes: bool = False
    counts: bool = False
    exchanges: bool = False
    axis_name: str | None = None
    takes_norms: bool = False
    shard_axes: tuple[str, ...] | None = None
