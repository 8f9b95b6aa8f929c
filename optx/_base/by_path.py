"""Choose a value for each leaf by the leaf's path."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Mapping
from typing import Any

import jax

from optx._base.boxes import is_box
from optx._base.trees import Path, Tree, names, optax_class_name, paths


@dataclasses.dataclass(frozen=True)
class ByPath:
    """What `by_path` returns. Called on a tree, it gives a tree of the chosen values."""

    rules: tuple[tuple[str, Any], ...]
    default: Any

    def __call__(self, params: Tree) -> Tree:
        values = self.values("by_path", "rules", params).values()
        return jax.tree.structure(params).unflatten(values)

    def values(self, call: str, name: str, params: Tree) -> dict[Path, Any]:
        """The value for each leaf. Errors call this object the argument `name` of `call`."""
        spelled, found, matched = path_strings(params), {}, set()
        for path, text in spelled.items():
            hits = [
                i for i, (pattern, _) in enumerate(self.rules) if fnmatch.fnmatchcase(text, pattern)
            ]
            found[path] = self.rules[hits[0]][1] if hits else self.default
            matched.update(hits)
        for i, (pattern, _) in enumerate(self.rules):
            if i not in matched and spelled:
                raise ValueError(_no_match_error(call, name, pattern, list(spelled.values())))
        return {path: found[path] for path in paths(params)}


def by_path(rules: Mapping[str, Any], *, default: Any) -> ByPath:
    """Choose a value for each parameter by its path, such as whether it decays or its group.

    Pass the result as `mask`, `axes`, `split`, `grow` or `keep_float32`, or as the labels of
    `partition`. It is also a function from the parameters to a tree of the values, so optax's
    `mask` takes it too, and calling it shows what it has chosen.

    A leaf's path is its keys joined by slashes, such as `layers/0/attention/kernel`. It is spelled
    the same way for dicts, lists, Linen, NNX and Equinox, and Flax's boxes are no part of it.

    Args:
        rules: A value for each pattern. The first pattern that matches a leaf's whole path wins.
            In a pattern, `*` matches any text, even across slashes. `?` matches one character, and
            `[0-3]` one of a set. A pattern that matches no leaf is an error.
        default: The value of the leaves that no pattern matches.

    Returns:
        The choice, to pass as an argument.

    Examples:
        >>> params = {"dense": {"bias": jnp.zeros(2), "kernel": jnp.ones((2, 2))}}
        >>> decays = optx.by_path({"*/kernel": True}, default=False)
        >>> decays(params)
        {'dense': {'bias': False, 'kernel': True}}
        >>> tx = optx.adamw(1e-3, mask=decays)
    """
    if not (isinstance(rules, Mapping) and all(isinstance(pattern, str) for pattern in rules)):
        raise TypeError(
            f"by_path: rules must be a dict from patterns to values, got {rules!r}. Try "
            "by_path({'*/kernel': True}, default=False)."
        )
    return ByPath(tuple(rules.items()), default)


def path_strings(params: Tree) -> dict[Path, str]:
    """The path of each leaf as a pattern sees it.

    A None counts as a leaf, since inside a `partition` it stands for a leaf of another group. So
    does the `MaskedNode` that `optax.partition` and `optax.masked` put in such a leaf's place.
    """
    is_hidden = lambda x: x is None or optax_class_name(x) == "MaskedNode"
    spelled = {}
    for path, node in jax.tree.leaves_with_path(params, lambda x: is_box(x) or is_hidden(x)):
        for inside, _ in jax.tree.leaves_with_path(node, is_hidden):
            # The first key inside a box only leads to the box's contents.
            spelled[(*path, *inside)] = "/".join(names((*path, *inside[1:])))
    return spelled


def _no_match_error(call: str, name: str, pattern: str, known: list[str]) -> str:
    if known == [""]:
        return (
            f"{call}: the pattern {pattern!r} in {name} matches no leaf, since it was matched to a "
            "single array, which has no path. optax.inject_hyperparams takes a by_path for a "
            "schedule and calls it on the count, unless you list its argument in static_args."
        )
    nearest = difflib.get_close_matches(pattern, known, 5, 0)
    is_an_ending = any(fnmatch.fnmatchcase(text, f"*/{pattern}") for text in known)
    hint = f" A pattern must match the whole path, so try {'*/' + pattern!r}." * is_an_ending
    return (
        f"{call}: the pattern {pattern!r} in {name} matches no leaf.{hint} The nearest paths are "
        f"{', '.join(map(repr, nearest))}."
    )
