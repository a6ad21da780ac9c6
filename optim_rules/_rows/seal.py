"""Noticing that an update of exact mode was changed before it was applied.

Such an update makes up missed steps, and those that other rows still owe would not follow the
change. Only choosing between the whole update and zero, to skip a step, is harmless.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from optim_rules._program.graph import UNCHANGED, Node, Values, last_equation

_NAME = "an update of sparse.exact"
CHANGED = (
    "An update from sparse.exact was changed before it was applied, and the steps that absent "
    "rows make up later would not be. Put the change inside sparse.exact, as a stage of a chain."
)


def named(values: jax.Array) -> jax.Array:
    return checkpoint_name(values, _NAME)


class Seal:
    """Remembers an update's values: by themselves, or if they are traced by their `named` copy."""

    def __init__(self, values: jax.Array) -> None:
        self._known = None if isinstance(values, jax.core.Tracer) else values

    def check(self, values: jax.Array) -> None:
        """Raises unless these are seen to be the values that were sealed."""
        if self._known is None or isinstance(values, jax.core.Tracer):
            verdicts = set(_of_traced(values))
        else:
            same = jnp.array_equal(values, self._known.astype(values.dtype), equal_nan=True)
            verdicts = {bool(same or not values.any())}
        if False in verdicts:
            raise ValueError(CHANGED)
        if None in verdicts:
            raise ValueError(CHANGED.replace("was changed", "may have been changed"))


def _of_traced(values: jax.Array) -> Iterator[bool | None]:
    found = last_equation(values)
    return _of_node(*found) if found else iter([None])


def _of_node(node: Node, inputs: Values) -> Iterator[bool | None]:
    """For each value that `node` may be, whether it is the update or zero. None is unknown."""
    if node.op == "input":
        yield from _of_traced(inputs[node])
    elif node.op == "name" and node.params["name"] == _NAME:
        yield True
    elif node.op in UNCHANGED | {"broadcast_in_dim", "convert_element_type"}:
        yield from _of_node(node.operands[0], inputs)
    elif node.op == "select_n":
        which, *cases = node.operands
        which = which.operands[0] if which.op == "broadcast_in_dim" else which
        yield which.size == 1 or None
        yield from (verdict for case in cases for verdict in _of_node(case, inputs))
    else:
        yield node.op == "literal" and not node.params["value"]
