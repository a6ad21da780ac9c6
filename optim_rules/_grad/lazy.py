"""Running a stock Optax optimizer on the listed rows only."""

import collections
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.operations import StepRows
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.families import Family, Hints
from optim_rules._engine.probing import one_listed_row, tied
from optim_rules._engine.traced import Traced
from optim_rules._jax import as_array
from optim_rules._program.folding import constant
from optim_rules._program.graph import Node, Values, applied, evaluate, ordered
from optim_rules._program.row_function import RowFunction
from optim_rules._rows.row_sparse import RowSparse, listing_of, recipe_of, relisted, with_values
from optim_rules._rules.rule import IN_TURN, Duplicates
from optim_rules._step.listed_rows import TableWork, may_overflow, step_tables
from optim_rules._step.totals import over_owners, reduced
from optim_rules._step.update import Update
from optim_rules._tree.checks import check_shape, leaves_like
from optim_rules._tree.nodes import instances, shape_of
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

HELD_BACK = optax.MultiStepsState | optax.ApplyEvery  # The states of stages that accumulate.
DEFERS = "it holds gradients back for a later step, which may not list the same rows"


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an elementwise Optax transformation on the listed rows of each sparse leaf.

    Other rows keep their parameters and slots. Dense leaves, and the state, are those of `tx`.
    A transformation that is not elementwise raises when it first meets a sparse leaf.

    Examples:
        >>> tx, table = lazy(optax.lion(0.5, weight_decay=0.0)), jnp.zeros(3)
        >>> g = RowSparse.from_rows([2], [7.0], 3)
        >>> tx.update(g, tx.init(table), table)[0].todense().tolist()
        [0.0, 0.0, -0.5]
    """
    if isinstance(tx, optax.MultiSteps):
        raise _refusal(DEFERS)
    return optax.GradientTransformationExtraArgs(tx.init, _LazyUpdate(tx))


def takes_entries(family: Family) -> bool:
    """Whether its rule steps once for each of a row's entries, even inside a wrapper."""
    return any(node.params.get("name") == IN_TURN for node in family.nodes)


class _LazyUpdate(Update):
    def __init__(self, tx: optax.GradientTransformation) -> None:
        self._tx = optax.with_extra_args_support(tx)

    def run(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, object], fused: bool
    ) -> tuple[Tree, Tree]:
        tables = {path: x for path, x in by_path(gradients).items() if isinstance(x, RowSparse)}
        if not tables:
            return self._tx.update(gradients, state, params, **extra)
        if instances(HELD_BACK, state):
            raise _refusal(DEFERS)
        if params is not None:
            leaves_like(gradients, "the gradients", params, "the parameters")
            for path, x in tables.items():
                check_shape(path, "gradient", x, "parameter", shape_of(by_path(params)[path]))
        narrow = [path for path, x in tables.items() if may_overflow(x)]
        if not narrow or instances(optax.ApplyIfFiniteState, state):
            return _LazyStep(self._tx, gradients, state, params, extra).results(fused)
        # An `apply_if_finite` on the outside has seen only the entries, so their sum must be wide.
        widened = _cast_rows(gradients, narrow, np.float32)
        with jax.numpy_dtype_promotion("standard"):
            updates, new = _LazyStep(self._tx, widened, state, params, extra).results(fused)
        return _cast_rows(updates, narrow, np.float16), optax.tree.cast_like(new, state)


class _LazyStep:
    """One call of a transformation, traced on dense tables, whose part the engine cuts to a row."""

    def __init__(
        self,
        tx: optax.GradientTransformationExtraArgs,
        gradients: Tree,
        state: Tree,
        params: Tree,
        extra: Mapping[str, object],
    ) -> None:
        tables = {path: x for path, x in by_path(gradients).items() if isinstance(x, RowSparse)}
        lengths = {x.shape[:1] for x in tables.values()}
        given = by_path(params)

        def step(own: list[jax.Array], state: Tree) -> Tree:
            """The new tables, the new state, the other updates, and the dtypes of the tables'."""
            pairs = zip(own, tables.values())
            dense = [one_listed_row(x, jnp.ones((), g.dtype), listing_of(g).axes) for x, g in pairs]
            grads = replace_by_path(gradients, dict(zip(tables, dense)))
            seen = replace_by_path(params, dict(zip(tables, own)))
            updates, new = tx.update(grads, state, seen, **extra)
            new = jax.tree.map(
                lambda x, old: x.astype(old.dtype) if old.shape[:1] in lengths else x, new, state
            )
            changes = [by_path(updates)[path] for path in tables]
            others = replace_by_path(updates, dict.fromkeys(tables))
            return [*map(_added, own, changes, dense)], new, others, [x.dtype for x in changes]

        self._arguments: list[Tree] = [given.get(path) for path in tables] + jax.tree.leaves(state)
        own = [
            given[k] if k in given else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for k, x in tables.items()
        ]
        self._traced = Traced(step, own, state)
        axes = {i: listing_of(x).axes for i, x in enumerate(tables.values())}
        hints = Hints(axes, resting=range(len(self._arguments)))
        self._analysis = Analysis(self._traced.jaxpr, hints)
        if self._analysis.refused:
            position, reason = min(self._analysis.refused.items())
            raise _refusal(reason.replace("it", repr([*tables][position]), 1))
        if any(x.arguments[1:2] and x.arguments[1] < len(tables) for x in self._analysis.families):
            raise _refusal("it combines the rows of two tables")
        families = sorted(self._analysis.families, key=lambda x: x.arguments)
        self._paths = [*tables]
        self._gradients = {x: relisted(g, x.axes) for x, g in zip(families, tables.values())}

    def results(self, fused: bool) -> tuple[Tree, Tree]:
        """The updates and the new state."""
        graph = self._analysis.graph
        known: Values = dict(zip(graph.inputs, self._arguments))
        self._add_totals(known)
        dtypes = self._traced.result(graph.outputs)[-1]
        alike: dict[tuple[Hashable, bool, np.dtype, np.dtype], list[Family]] = (
            collections.defaultdict(list)
        )
        for family, gradient in self._gradients.items():
            is_in_turn = takes_entries(family) and not listing_of(gradient).summed
            absence = self._analysis.families[family]
            alike[
                absence or family, is_in_turn, gradient.dtype, dtypes[family.arguments[0]]
            ].append(family)

        stepped: dict[int, object] = {}
        for (_, is_in_turn, _, dtype), families in alike.items():
            work = [
                self._work(x, Duplicates.IN_TURN if is_in_turn else Duplicates.SUMMED)
                for x in families
            ]
            function = _row_function(families[0], self._gradients[families[0]].dtype, dtype, known)
            for family, (update, slots) in zip(families, step_tables(function, work, fused)):
                stepped |= zip(family.arguments, [update, *slots])
        evaluate(graph.effects, known)
        outputs = (
            stepped[i] if i in stepped else as_array(*evaluate([x], known))
            for i, x in enumerate(graph.outputs)
        )
        _, state, others, _ = self._traced.result(outputs)
        # A `RowSparse` that has been through `unflatten` has lost its recipe.
        return replace_by_path(others, {x: stepped[i] for i, x in enumerate(self._paths)}), state

    def _work(self, family: Family, duplicates: Duplicates) -> TableWork:
        param, *slots = (self._arguments[i] for i in family.arguments)
        gradient = self._gradients[family]
        return TableWork.of(gradient, param, slots, duplicates, gradient.dtype)

    def _add_totals(self, known: Values) -> None:
        """Evaluates sums over whole gradients, such as a norm. Independent ones go together."""
        left = {
            node: (*own, g) for x, g in self._gradients.items() for node, own in x.totals.items()
        }
        if any(term.members for _, term, _ in left.values()):
            raise _refusal("it reduces a table or a slot to one number, which is not elementwise")
        while left:
            ready = [
                node for node, x in left.items() if left.keys().isdisjoint(ordered(x[1].outputs))
            ]
            spread = {}
            local = {}
            for node in ready:
                op, term, gradient = left.pop(node)
                entries, take, shares = recipe_of(gradient)
                function = term.function(known)
                if shares:
                    spread[node] = op, function, shares
                else:
                    local[node] = (
                        op,
                        StepRows(function, listing_of(gradient).groups, entries, take=take),
                    )
            terms = run_all(x for _, x in local.values())
            totals = [
                reduced(op, x.groups, *own) for (op, x), (own, _) in zip(local.values(), terms)
            ]
            totals += over_owners([*spread.values()])
            known |= {node: x.astype(node.dtype) for node, x in zip([*local, *spread], totals)}


@jax.numpy_dtype_promotion("standard")
def _added(param: jax.Array, update: jax.Array, gradient: jax.Array) -> jax.Array:
    return tied((param + update).astype(param.dtype), gradient)


def _row_function(family: Family, taken: np.dtype, given: np.dtype, known: Values) -> RowFunction:
    """From a row's gradient and members to its update and new slots, with the first two dtypes."""
    assert family.step is not None
    choice, *slots = family.step.outputs
    _, new, _ = choice.operands
    param = next(iter(family.step.members))
    while new.op == "convert_element_type":  # What is left is the sum in `_added`.
        new = new.operands[0]
    update = constant(param.aval, 0) if new is param else new.operands[1]
    update = applied(lambda x: x.astype(given), update)
    gradient = next(iter(family.step.inflows), Node("input", param.aval.update(dtype=taken)))
    return RowFunction.of([gradient, *family.step.members], [update, *slots], known)


def _cast_rows(tree: Tree, paths: list[LeafPath], dtype: type) -> Tree:
    leaves = by_path(tree)
    sparse = (path for path in paths if isinstance(leaves[path], RowSparse))
    cast = {k: with_values(leaves[k], leaves[k].values.astype(dtype)) for k in sparse}
    return replace_by_path(tree, cast)


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"sparse.lazy cannot run this transformation on the listed rows only: {reason}. Accumulate "
        "with sparse.accumulate or the Trainer's microbatches, or give the tables another "
        "rule with optax.partition."
    )
