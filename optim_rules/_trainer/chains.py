"""Fitting a user's transformation to an NNX module's trees, and to a state from elsewhere."""

import sys

import jax
import optax

from optim_rules._jax import PyTreeDef
from optim_rules._rules.primitive import STEP
from optim_rules._step.factories import count_per_parameter
from optim_rules._step.slots import with_step_counts
from optim_rules._step.update import rule_of
from optim_rules._trainer.optimizer import Chain, Transformation
from optim_rules._trainer.run import merge, nnx_structure
from optim_rules._tree.nodes import unboxed
from optim_rules._tree.paths import Paths, Tree, by_path, filled_from


class Chains:
    """The `Chain` for each kind of model and state. Nearly always there is one."""

    def __init__(
        self, tx: optax.GradientTransformation, exact: bool, average: float | None, rounding: str
    ) -> None:
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            raise TypeError(f"tx must be an Optax transformation, got {type(tx).__name__}.")
        if average is not None and not (isinstance(average, int | float) and 0 <= average < 1):
            raise ValueError(f"average must be a decay in [0, 1), such as 0.999; got {average!r}.")
        if rounding not in ("nearest", "stochastic"):
            raise ValueError(f'rounding must be "nearest" or "stochastic", got {rounding!r}.')
        self.rounding = rounding
        self.tx = optax.with_extra_args_support(tx)
        self.exact = exact
        self.average = average
        self._chains: dict[tuple[PyTreeDef, bool], Chain] = {}

    def for_model(self, weights: Tree, rest: Tree, state: Paths) -> Chain:
        """The chain for a model. `state` has the paths of any state that it must go on from."""
        tx = self.tx
        boxes = nnx_structure(rest)
        # A run holds a module's parameters as dicts, which some masks and labels do not fit.
        if boxes is not None and not _fits(tx, weights) and _fits(_boxed(tx, boxes), weights):
            tx = _boxed(tx, boxes)
        # PyTorch's parameters may each have their own step count, which a slot then holds.
        counts = _own_counts(state)
        adds = counts > 0 and counts > _own_counts(by_path(jax.eval_shape(tx.init, weights)))
        key = None if tx is self.tx else boxes, adds
        if key not in self._chains:
            self._chains[key] = Chain(
                _counting(tx) if adds else tx, self.exact, self.average, self.rounding
            )
        return self._chains[key]

    def as_given(self, state: Tree, weights: Tree, rest: Tree) -> Tree:
        """A chain's state as a dense loop holds it: for a module, as `nnx.Optimizer` does."""
        boxes = nnx_structure(rest)
        nnx = sys.modules.get("flax.nnx")
        if not nnx or boxes is None or not _fits(_boxed(self.tx, boxes), weights):
            return state

        def of_optimizer(weights: Tree, rest: Tree) -> Tree:
            return nnx.Optimizer(merge(weights, rest), self.tx, wrt=nnx.Param).opt_state

        like = jax.eval_shape(of_optimizer, weights, rest)
        leaves = by_path(state)
        return filled_from(like, leaves) if by_path(like).keys() == leaves.keys() else state


def _own_counts(paths: Paths) -> int:
    return sum(a == "slots" and b == STEP for path in paths for a, b in zip(path, path[2:]))


def _counting(tx: Transformation) -> Transformation:
    if rule_of(tx):
        return count_per_parameter(tx)
    return Transformation(lambda params: with_step_counts(tx.init(params)), tx.update)


def _fits(tx: Transformation, weights: Tree) -> bool:
    """Whether the masks and labels in `tx` fit this tree. Only trying them can tell."""
    try:
        jax.eval_shape(tx.init, weights)
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return True


def _boxed(tx: Transformation, boxes: PyTreeDef) -> Transformation:
    """Hands `tx` what `nnx.Optimizer` does: variables at `init`, and then a `State` of arrays."""
    nnx = sys.modules["flax.nnx"]

    def init(params: Tree) -> Tree:
        return unboxed(tx.init(boxes.unflatten(jax.tree.leaves(params))))

    def update(grads: Tree, state: Tree, params: Tree, **extra: object) -> Tree:
        updates, state = tx.update(nnx.State(grads), state, nnx.State(params), **extra)
        return nnx.to_pure_dict(updates), state

    return Transformation(init, update)
