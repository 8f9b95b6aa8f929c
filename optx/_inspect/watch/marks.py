"""Find the places in a traced program where a chain decides whether to skip the step.

A skipped step returns its old parameters and state, so the inf or NaN that caused the skip reaches
no result. The guard therefore puts its tests in name scopes, by which this module finds them.
"""

from collections.abc import Iterable

from optx._core.record import GRADIENT_TEST, VALUE_TEST, VERDICT
from optx.amp._cast.program import Op, Value
from optx.amp._cast.sites import is_inexact


class Marks:
    """The guard's tests among `ops`. All attributes are empty for a program without a chain.

    Attributes:
        gradient_tests: The ops that test the gradients. The first input of each is the squared
            global norm.
        value_tests: The ops that test another value, such as the loss, a scheduled setting, or a
            stage's update. Each maps to the floats that it tests.
        verdicts: The ops that decide whether to take the step. The first input of each is the code
            of the step's `Fault`.
    """

    def __init__(self, ops: Iterable[Op]) -> None:
        self.gradient_tests: set[Op] = set()
        self.value_tests: dict[Op, list[Value]] = {}
        self.verdicts: set[Op] = set()
        made_by_tests: set[Value] = set()
        for op in ops:
            scopes = str(op.name_stack)
            if op.name == "ne" and GRADIENT_TEST in scopes:
                self.gradient_tests.add(op)
            elif op.name == "eq" and VERDICT in scopes:
                self.verdicts.add(op)
            elif VALUE_TEST in scopes:
                # A test has constants and intermediate values too, such as the inf of `x < inf`.
                made_by_tests.update(op.outputs, *(body.inputs for body in op.bodies))
                is_tested = lambda x: is_inexact(x) and x not in made_by_tests
                if tested := list(filter(is_tested, op.inputs)):
                    self.value_tests[op] = tested
