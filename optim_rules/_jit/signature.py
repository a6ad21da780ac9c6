"""What `jax.jit` makes of a function and its options, for arguments of one type, leaf by leaf."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath

from optim_rules._engine.families import Names
from optim_rules._engine.opening import names_inside
from optim_rules._jax import ClosedJaxpr, JitOptions, PyTreeDef
from optim_rules._jit.deferred import stand_in_for
from optim_rules._jit.packing import Arguments, is_packed
from optim_rules._tree.paths import Tree

Placement = Sharding | PartitionSpec | None  # As an option of `jax.jit` gives it.
_NAMED = jax.tree_util.DictKey, jax.tree_util.GetAttrKey
_ON_A_MESH = frozenset({"reshard", "shard_map", "sharding_constraint"})


@dataclasses.dataclass(frozen=True)
class Signature:
    """Sequences have an entry for each leaf of the arguments, or of the results.

    Attributes:
        labels: what to call each argument.
        names: the dict keys and attributes that lead to each argument, and to each result.
        buffer_shardings: that of each argument, if it is kept as a table or slot.
        results: their types.
        structure: their tree.
        is_packed: that tree holds NNX objects, or leaves that are not arrays.
        compiling: the options that concern the compiler.
    """

    jaxpr: ClosedJaxpr
    labels: Sequence[str]
    names: tuple[Names, Names]
    donated: Sequence[bool]
    in_shardings: Sequence[Placement]
    out_shardings: Sequence[Placement]
    buffer_shardings: Sequence[Placement]
    results: Sequence[ShapedArray]
    structure: PyTreeDef
    is_packed: bool
    compiling: Mapping[str, object]

    @classmethod
    def of(
        cls,
        traced: jax.stages.Traced,
        arguments: Arguments,
        options: JitOptions,
        parameters: Sequence[str],
    ) -> "Signature":
        args, kwargs = tree = jax.tree.unflatten(arguments.structure, range(len(arguments.leaves)))
        inputs = [path for path, _ in jax.tree.leaves_with_path(tree)]
        outputs = [path for path, _ in jax.tree.leaves_with_path(traced.out_info)]
        dynamic = tuple(x for i, x in enumerate(args) if i not in arguments.static)
        given = options.get("in_shardings")
        in_shardings = _by_leaf(tuple(given) if isinstance(given, list) else given, dynamic)
        in_shardings += _by_leaf(None, kwargs)
        return cls(
            jaxpr=traced.jaxpr,
            labels=[_label(path, parameters) for path in inputs],
            names=([_names(x[2:]) for x in inputs], [*map(_names, outputs)]),
            donated=[x.donated for x in jax.tree.leaves(traced.args_info)],
            in_shardings=in_shardings,
            buffer_shardings=in_shardings,
            out_shardings=_by_leaf(options.get("out_shardings"), traced.out_info),
            results=traced.jaxpr.out_avals,
            structure=jax.tree.structure(traced.out_info),
            is_packed=is_packed(traced.out_info),
            compiling={
                k: options[k] for k in ("backend", "compiler_options", "device") if k in options
            },
        )

    def placed(self, i: int, x: object) -> jax.ShapeDtypeStruct:
        """The type of an argument, with the sharding that it has in the step."""
        x = stand_in_for(x)
        sharding = self.buffer_shardings[i]
        if isinstance(sharding, PartitionSpec):
            sharding = NamedSharding(jax.sharding.get_abstract_mesh(), sharding)
        if sharding is None and getattr(x, "committed", True):
            sharding = getattr(x, "sharding", None)
        aval = self.jaxpr.in_avals[i]
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    def platform(self, leaves: Sequence[object]) -> str | None:
        """That of the one device on which a call runs. None if it may run on several."""
        arrays = (x for x in (*leaves, *self.jaxpr.consts) if getattr(x, "committed", True))
        own = (getattr(x, "sharding", None) for x in arrays)
        shardings: list[Any] = [x for x in (*own, *self.in_shardings, *self.out_shardings) if x]
        is_local = all(isinstance(x, Sharding) and x.num_devices == 1 for x in shardings)
        names_mesh = not _ON_A_MESH.isdisjoint(names_inside({"jaxpr": self.jaxpr}))
        if not is_local or names_mesh or not jax.sharding.get_abstract_mesh().empty:
            return None
        devices = (device for x in shardings for device in x.device_set)
        return next((x.platform for x in devices), jax.default_backend())


def _by_leaf(prefix: Tree, tree: Tree) -> list[Placement]:
    found: list[Placement] = []

    def spread(x: Placement, subtree: Tree) -> None:
        found.extend([x] * len(jax.tree.leaves(subtree)))

    jax.tree.map(spread, prefix, tree, is_leaf=lambda x: x is None)
    return found


def _names(path: KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((x,), simple=True) for x in path if isinstance(x, _NAMED))


def _label(path: KeyPath, parameters: Sequence[str]) -> str:
    first, *rest = (jax.tree_util.keystr((x,), simple=True) for x in path[1:])
    if path[0].idx == 0:
        first = parameters[int(first)] if int(first) < len(parameters) else f"args[{first}]"
    return "/".join([first, *rest])
