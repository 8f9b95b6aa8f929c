"""The protocol behind our own transforms, as the author of a new one meets it."""

import optx
from optx._core.entry import transformation
from optx._core.stage import Stage


def test_init_is_told_which_leaves_any_stage_freezes():
    told = []

    class Probe(Stage):
        name = "probe"

        def init(self, params, frozen):
            told.append({path[0].idx for path in frozen})
            return super().init(params, frozen)

    probe = transformation(Probe())
    groups = optx.partition({"off": optx.freeze(), "on": probe}, ["on", "off"])
    optx.amp.master_weights(optx.chain(probe, optx.accumulate(groups, 2))).init([1.0, 2.0])
    assert told == [{1}, set()]  # A group is not told of other groups' leaves.
