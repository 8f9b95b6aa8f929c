"""The cause and the remedy that `explain` gives for each kind of skip."""

from optx._base.trees import find
from optx._core.gate import Account, GateState
from optx._core.record import NAMED_SETTINGS, Fault, GuardState

_DIAGNOSE = "call optx.diagnose(step, params, state, batch) with a batch that is skipped."
_DIAGNOSE_THE_MODEL = (
    f"{_DIAGNOSE} It names the argument or the line where the inf or NaN begins. The list of "
    "leaves cannot, since a NaN spreads."
)
_DIAGNOSE_THE_STAGES = f"{_DIAGNOSE} It names the line of the stage or the schedule at fault."
_FLOAT16 = (
    " If the forward pass overflows float16, no loss scale can cure it: run that part under "
    "optx.amp.full_precision(), or use bfloat16."
)
# Any other fault comes from a gate, and that gate's `explain_skip` puts it into words.
_ACCOUNTS = {
    Fault.OVERFLOW: Account(
        ("the gradients held an inf, or were too large to square",), _DIAGNOSE_THE_MODEL
    ),
    Fault.NAN: Account(("the gradients held a NaN",), _DIAGNOSE_THE_MODEL),
    Fault.LOSS: Account(("the loss was not finite",), _DIAGNOSE_THE_MODEL),
    Fault.UPDATE: Account(
        ("a stage made a non-finite update from finite gradients",), _DIAGNOSE_THE_STAGES
    ),
    Fault.STATE: Account(
        ("a stage turned its state non-finite on finite gradients",), _DIAGNOSE_THE_STAGES
    ),
    Fault.TOO_LARGE: Account(
        ("the gradients times the rates and factors of the stages were too large",),
        "lower the learning rate, or the factor of a scale.",
    ),
    Fault.EXTRA: Account(
        ("an extra argument of update, batch_weight, was negative or not finite",),
        "check how that argument is computed.",
    ),
    Fault.OTHER_SETTING: Account(
        ("a setting of a stage, given as a JAX scalar or a schedule, was out of its range",),
        "correct that setting. A schedule stays at that value, as a skip does not advance it.",
    ),
    Fault.EMPTY: Account(
        ("the batch was empty, with batch_weight=0",),
        "leave empty batches out. Under accumulate, dividing the loss by max(tokens, 1) does too.",
    ),
} | {
    Fault.SETTING + i: Account(
        (f"a stage's {name} was not {allowed.text}",),
        f"correct {name}. A schedule stays at that value, as a skip does not advance it. If the "
        "value is inf or NaN, optx.diagnose names the line that made it.",
    )
    for i, (name, allowed) in enumerate(NAMED_SETTINGS.items())
}
LEAF_CAUSES = {Fault.OVERFLOW: "inf or too large", Fault.NAN: "NaN", Fault.UPDATE: "bad update"}


def account_of(guard: GuardState, dtypes: set[str]) -> Account:
    """The account of the latest skip, given the names of the parameters' dtypes."""
    record = guard.record
    account = _ACCOUNTS.get(int(record.fault), Account((), "check the gates."))
    if record.fault == Fault.LOSS and (worst := record.leaf_faults.max()):
        account = account._replace(causes=account.causes + _ACCOUNTS[int(worst)].causes)
    may_use_float16 = "float16" in dtypes or (guard.loss_scale and "bfloat16" not in dtypes)
    if record.fault in (Fault.OVERFLOW, Fault.NAN, Fault.LOSS) and may_use_float16:
        account = account._replace(remedy=_DIAGNOSE_THE_MODEL + _FLOAT16)
    for gate in find(guard, GateState):
        account = gate.explain_skip(record, account)
    # The gate may be gone, if the state was converted to another transform since.
    return account._replace(causes=account.causes or ("a gate vetoed it",))
