"""The `update` of this library's transformations, which has more to offer than being called."""

import abc
from collections.abc import Mapping

import optax

from optim_rules._rules.rule import Rule
from optim_rules._tree.paths import Tree


class Update(abc.ABC):
    """`rule` is None unless it is one of this library's optimizers."""

    rule: Rule | None = None

    def __call__(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        return self.run(updates, state, params, extra_args, fused=False)

    @abc.abstractmethod
    def run(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, object], fused: bool
    ) -> tuple[Tree, Tree]:
        """The updates and the new state. If `fused`, an update may be `Applied` already."""


def rule_of(tx: optax.GradientTransformation) -> Rule | None:
    """None unless it is one of this library's optimizers, with nothing around it."""
    update = getattr(tx, "update", None)
    return update.rule if isinstance(update, Update) else None
