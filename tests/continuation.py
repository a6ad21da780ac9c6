"""Carries a saved run on, and compares it with what its framework did next."""

import jax
import numpy as np
import optax
from recordings import DATA, factory

import optim_rules as rules
from optim_rules import sparse

CHECKPOINTS = sorted((DATA / "checkpoints").iterdir())


def carry_on(run, saved):
    """Hyperparameters come from the file where it has them, and from the recording otherwise."""
    build = factory(run["dialect"], run["optimizer"])
    recorded = run.get("param_groups") or [{"params": list(saved.params), "kwargs": {}}]
    groups = saved.groups or [(g["params"], run["kwargs"] | g["kwargs"]) for g in recorded]
    tx = optax.partition(
        {str(i): build(**kwargs) for i, (_, kwargs) in enumerate(groups)},
        {name: str(i) for i, (names, _) in enumerate(groups) for name in names},
    )

    def leaf(gradient, param):
        if not isinstance(gradient, dict):
            return np.array(gradient, "float32")
        rows = gradient["indices"], np.array(gradient["values"], "float32")
        return sparse.RowSparse.from_rows(*rows, len(param), sum_duplicates=False)

    @jax.jit
    def advance(params, state):
        for step in run["steps"]:
            grads = {name: leaf(step["grads"][name], param) for name, param in params.items()}
            updates, state = tx.update(grads, state, params)
            params = rules.apply_updates(params, updates)
        return params

    assert saved.step in (None, run["step"]) and saved.params.keys() == run["params"].keys()
    params = advance(saved.params, rules.import_slots(tx, saved.params, saved.slots, run["step"]))
    for name, expected in run["steps"][-1]["params"].items():
        np.testing.assert_allclose(params[name], expected, run["rtol"], run["atol"])
