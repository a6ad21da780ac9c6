"""Differentiating a lookup inside `cond` or `scan`, on an Explicit mesh under JAX 0.7.

There `jax.grad` fails, since the forward pass hands the backward one ids that are typed for another
mesh. A body that is rematerialized hands on only its own arguments.
"""

from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from optim_rules._engine.traced import Traced
from optim_rules._jax import FAILS_ON_EXPLICIT_RESIDUALS, ClosedJaxpr
from optim_rules._tree.paths import Tree


def differentiable(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """The same function. Its first argument has the parameters."""

    def rewritten(params: Tree, *args: Tree) -> Tree:
        if not any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(params)):
            return function(params, *args)
        traced = Traced(lambda params: function(params, *args), params)
        return traced.result(jaxpr_as_fun(_rewritten(traced.jaxpr))(*jax.tree.leaves(params)))

    return rewritten if FAILS_ON_EXPLICIT_RESIDUALS else function


def _rewritten(closed: ClosedJaxpr) -> ClosedJaxpr:
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=[*map(_with_new_bodies, closed.eqns)]))


def _with_new_bodies(eqn: JaxprEqn) -> JaxprEqn:
    match eqn.primitive.name:
        case "cond":
            bodies = dict(branches=tuple(map(_rematerialized, eqn.params["branches"])))
        case "scan":
            bodies = dict(jaxpr=_rematerialized(eqn.params["jaxpr"]))
        case "jit":
            bodies = dict(jaxpr=_rewritten(eqn.params["jaxpr"]))
        case _:
            return eqn
    return eqn.replace(params=eqn.params | bodies)


def _rematerialized(body: ClosedJaxpr) -> ClosedJaxpr:
    function = jax.checkpoint(jaxpr_as_fun(_rewritten(body)), prevent_cse=False)
    return jax.make_jaxpr(function)(*body.in_avals)
