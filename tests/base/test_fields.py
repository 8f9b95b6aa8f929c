"""What the classes of state declare, held against optax's catalog."""

import inspect
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx._base import conversion
from optx._base.fields import fields_of, is_known
from optx._base.optax_states import OPTAX_FIELDS
from optx._base.state_classes import OURS
from optx._core.foreign import behaviour
from optx._storage.slots import slots
from tests.helpers import assert_same_bits, mostly_full, random_tree, run

pytestmark = pytest.mark.lenient
FIELDS = "averages", "mirrors", "squares", "inner", "groups", "count", "window"
RULES = "step_sizes", "spare", "settings"


def blank(cls):
    return cls._make([None] * len(cls._fields))


def optax_classes():
    is_wanted = lambda name: name.startswith("optax.") and "experimental" not in name
    found = [
        x for name in filter(is_wanted, list(sys.modules)) for x in vars(sys.modules[name]).values()
    ]
    return {
        x
        for x in found
        if isinstance(x, type) and hasattr(x, "_fields") and x.__module__.startswith("optax.")
    }


def optax_catalog():
    """Every transform that needs no argument but a learning rate, and some that need more."""
    found = {}
    for module in optax, optax.contrib:
        for name, factory in vars(module).items():
            if inspect.isfunction(factory) and not name.startswith("_"):
                signature = inspect.signature(factory)
                required = [k for k, p in signature.parameters.items() if p.default is p.empty]
                is_simple = required in ([], ["learning_rate"]) and "noisy" not in name
                if is_simple and "Transformation" in str(signature.return_annotation):
                    found[name] = factory(*[0.1] * len(required))
    sgd = optax.sgd(0.1, 0.9)
    return found | {
        "sam": optax.contrib.sam(optax.sgd(1.0), optax.sgd(0.1)),
        "mechanize": optax.contrib.mechanize(sgd),
        "MultiSteps": optax.MultiSteps(sgd, 2).gradient_transformation(),
        "inject_hyperparams": optax.inject_hyperparams(optax.adam)(lambda count: 0.1 / (1 + count)),
        "apply_if_finite": optax.apply_if_finite(sgd, 2),
        "flatten": optax.flatten(optax.adam(0.1)),
        "centered": optax.rmsprop(0.1, centered=True, bias_correction=True, momentum=0.9),
    }


CATALOG = optax_catalog()
NEEDS_A_LOSS = "lbfgs", "polyak", "momo", "plateau", "sophia", "hutchinson"


def test_the_classes_of_optax_that_are_unknown_hold_no_state():
    unknown = {cls.__name__ for cls in optax_classes() if not is_known(blank(cls))}
    assert unknown == {
        *("GradientTransformation", "GradientTransformationExtraArgs", "LookaheadParams"),
        *("GaLoreDimensionNumbers", "MuonDimensionNumbers", "MaskedNode", "Aux"),
        *("BacktrackingLineSearchState", "ZoomLinesearchState", "SplitRealAndImaginaryArrays"),
    }
    assert set(OPTAX_FIELDS) <= {cls.__name__ for cls in optax_classes()}
    listed = (
        conversion._OPTAX,
        behaviour._INJECTED,
        behaviour._LINE_SEARCHES,
        behaviour._HOLDING_BACK,
    )
    assert set().union(*listed) <= set(OPTAX_FIELDS)


def test_every_declared_field_exists():
    for cls in optax_classes() | set(OURS):
        named = [getattr(fields_of(blank(cls)), role) or () for role in FIELDS]
        named += [getattr(conversion.conversion_of(blank(cls)), rule) or () for rule in RULES]
        fields = {name for x in named for name in ([x] if isinstance(x, str) else x)}
        assert fields - {"hyperparams_states"} <= set(cls._fields), cls


@pytest.mark.parametrize("name", CATALOG)
def test_the_declared_mirrors_are_the_arrays_that_grow_with_the_parameters(name):
    one = {"a": jnp.ones((2, 2))}
    state, more = (jax.eval_shape(CATALOG[name].init, p) for p in (one, one | {"b": one["a"]}))
    rest = lambda state, params: [s.path for s in slots(state, params) if s.param is None]
    assert rest(state, one) == rest(more, one | {"b": one["a"]})
    for slot in slots(state, one):
        assert slot.param is None or slot.param[:1] == ("a",) * (name != "flatten")


# On its own, `scale_by_muon` takes only one matrix. The entry "muon" steps its state.
UNSTEPPED = *NEEDS_A_LOSS, "scale_by_muon"
STEPPED = [name for name in CATALOG if not any(word in name for word in UNSTEPPED)]


@pytest.mark.sweep
@pytest.mark.parametrize("name", mostly_full(STEPPED, ["sam", "adamax", "inject_hyperparams"]))
def test_a_state_of_optaxs_converts_to_itself_with_no_bit_changed(name):
    tx, grads = CATALOG[name], [random_tree(i) for i in range(4)]  # They leave no window open.
    params, state = run(tx, random_tree(), grads)
    assert_same_bits(optx.convert_state(state, tx, params, same_rule=True), state)


@pytest.mark.parametrize(
    ("tx", "field"),
    [
        (CATALOG["centered"], "mu"),
        (optax.rmsprop(0.1, centered=True), "nu"),
        (CATALOG["schedule_free_adamw"], "z"),
        (CATALOG["prodigy"], "params0"),
        (CATALOG["madgrad"], "x0"),
    ],
)
def test_compact_refuses_what_needs_all_its_digits(tx, field):
    with pytest.raises(ValueError, match=f"'{field}' needs all its digits"):
        optx.compact(tx, **{field: "int8"}).init(jnp.ones((64, 64)))


def test_compact_leaves_the_settings_within_a_field_that_it_rounds():
    inner, w = optax.masked(optax.inject_hyperparams(optax.adam)(0.1), True), jnp.ones(4)
    moved, state = run(optx.compact(inner, inner_state="bfloat16"), w, [w])
    assert [x.ndim for x in jax.tree.leaves(state) if x.dtype == jnp.bfloat16] == [1, 1]
    np.testing.assert_allclose(moved, 0.9, 1e-4)


def test_the_source_of_a_class_can_be_found():
    ours = [cls for cls in OURS if cls.__module__.startswith("optx.")]
    for cls in *ours, optx.Report, optx.SparseGrad, optx.GradientTransformation:
        assert f"class {cls.__name__}(" in inspect.getsource(cls)


class Mine(optx.AdamState):
    pass


def test_a_users_subclass_pickles_as_itself():
    assert type(pickle.loads(pickle.dumps(Mine(1, 2, 3)))) is Mine
