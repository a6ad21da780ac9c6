"""Every target recording, under jit, within its own tolerance."""

import functools

import jax
import numpy as np
import pytest
from recordings import CASES, TARGETS, build

import optim_rules as rules
from optim_rules.sparse import RowSparse

# Slots that a framework keeps although they have no effect without this argument.
INERT = {"momentum": "momentum", "mom": "momentum", "moment": "momentum", "mean_grad": "centered"}


def stacked_inputs(case):
    if not case["sparse"]:
        return np.array([step["grad"] for step in case["steps"]], case["dtype"])
    longest = max(len(step["indices"]) for step in case["steps"])
    ids = np.full((len(case["steps"]), longest), -1)
    width = len(case["params"][0])
    values = np.full((*ids.shape, width), np.nan, case["dtype"])
    for i, step in enumerate(case["steps"]):
        ids[i, : len(step["indices"])] = step["indices"]
        values[i, : len(step["indices"])] = np.reshape(step["values"], (-1, width))
    return ids, values


def replay(case):
    tx = build(case)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, gradient):
        if case["sparse"]:
            gradient = RowSparse.from_rows(*gradient, len(params), sum_duplicates=False)
        update, state = tx.update(gradient, state, params)
        return rules.apply_updates(params, update), state, getattr(update, "values", update)

    params = jax.device_put(np.array(case["params"], case["dtype"]))
    state, inputs = tx.init(params), stacked_inputs(case)
    for i in range(len(case["steps"])):
        params, state, update = step(params, state, jax.tree.map(lambda x, i=i: x[i], inputs))
        yield jax.tree.map(np.array, (params, rules.export_slots(tx, state), update))


def caffe2_outputs(case, i, update):
    """The operators' extra outputs, as they follow from our update."""
    step, rate = case["steps"][i], case["learning_rates"][i]
    update = update[: len(step["indices"])] if case["sparse"] else update
    if "Adam" in case["optimizer"]:
        return {"output_grad": update / rate}
    return {"output_grad": -update, "output_update": update}


def test_there_are_423_targets():
    assert (len(CASES), len(TARGETS)) == (437, 423)


def on_each_path(case):
    """A dense `update` is one program on all. The two XLA paths differ in how they sum entries."""
    paths = {"kernels": "auto"} | ({"xla": "xla"} if case["sparse"] else {})
    if case["sparse"] and any(len({*x["indices"]}) < len(x["indices"]) for x in case["steps"]):
        paths["accelerator"] = "accelerator"
    for name, backend in paths.items():
        yield pytest.param(case, backend, id=f"{name}-{case['id']}")


@pytest.mark.quick("kernels-*")
@pytest.mark.parametrize(
    ("case", "backend"), [x for case in TARGETS for x in on_each_path(case)], indirect=["backend"]
)
def test_recording(case, backend):
    def check(got, recorded):
        recorded = np.reshape(recorded, got.shape)
        np.testing.assert_allclose(got, recorded, case["rtol"], case["atol"], equal_nan=False)

    with jax.enable_x64(case["dtype"] == "float64"):
        for i, (params, slots, update) in enumerate(replay(case)):
            recorded = case["steps"][i]
            assert params.dtype == case["dtype"]
            check(params, recorded["params"])
            for name in slots.keys() | recorded["slots"].keys():
                if name in slots:
                    check(slots[name], recorded["slots"][name])
                else:
                    assert not case["kwargs"].get(INERT[name])
            for name in recorded.get("outputs", {}).keys() - {"output_effective_lr"}:
                check(caffe2_outputs(case, i, update)[name], recorded["outputs"][name])
