"""Everything that the author of an optimizer needs. docs/architecture.md has a worked example.

An optimizer is a `Rule` for one leaf, which reads and writes each running average through a
`Moment`. `optimizer` adds the learning rate and the weight decay.
"""

from optx._base.checks import FRACTION, NON_NEGATIVE, POSITIVE, UNIT, Rate, Scalar, Setting
from optx._base.numerics import safe_sqrt, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.protocol import GradientTransformation
from optx.transforms._rules.moment import Moment
from optx.transforms._rules.optimizer import optimizer
from optx.transforms._rules.rule import Coefficients, Rule, bias_correction

__all__ = [
    "FRACTION",
    "NON_NEGATIVE",
    "POSITIVE",
    "UNIT",
    "Coefficients",
    "GradientTransformation",
    "Moment",
    "Path",
    "Rate",
    "Rule",
    "Scalar",
    "Setting",
    "Tree",
    "bias_correction",
    "optimizer",
    "safe_sqrt",
    "state_class",
    "zero_count",
]
