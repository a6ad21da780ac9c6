"""Runs a recording's inputs through the real framework.

As a script, it records: `python tests/frameworks.py IN.json OUT.json` reads a list of cases and
writes them with each step's `params` and `slots` as the installed framework computes them.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

PACKAGES = dict(
    torch="torch",
    paddle="paddle",
    keras="keras",
    keras_legacy="tf_keras",
    tf1="tensorflow",
    fbgemm="fbgemm_gpu",
)


def optimizer_class(dialect, name):
    path = dict(
        torch="optim",
        paddle="optimizer",
        keras="optimizers",
        keras_legacy="optimizers.legacy",
        tf1="compat.v1.train",
    )[dialect]
    found = importlib.import_module(PACKAGES[dialect])
    for part in [*path.split("."), name]:
        found = getattr(found, part)
    return found


def inputs(case):
    """Each step's rate or None, its ids or None, and its gradient."""
    for i, step in enumerate(case["steps"]):
        rate = case["learning_rates"][i] if case["learning_rates"] else None
        if case["sparse"]:
            values = np.reshape(step["values"], (-1, *np.shape(case["params"])[1:]))
            yield rate, np.array(step["indices"], "int64"), values.astype(case["dtype"])
        else:
            yield rate, None, np.array(step["grad"], case["dtype"])


def run_torch(case):
    import torch

    torch.set_default_dtype(getattr(torch, case["dtype"]))  # That of NAdam's mu_product.
    param = torch.nn.Parameter(torch.tensor(np.array(case["params"], case["dtype"])))
    optimizer = optimizer_class("torch", case["optimizer"])([param], **case["kwargs"])
    for rate, ids, values in inputs(case):
        if rate is not None:
            optimizer.param_groups[0]["lr"] = rate
        param.grad = (
            torch.tensor(values)
            if ids is None
            else torch.sparse_coo_tensor(ids[None], values, param.shape, check_invariants=True)
        )
        optimizer.step()
        state = {k: v for k, v in optimizer.state[param].items() if k != "step" and v is not None}
        yield param.detach().numpy(), {k: v.to_dense().numpy() for k, v in state.items()}
    torch.set_default_dtype(torch.float32)


def run_tensorflow(case):
    import keras
    import tensorflow as tf

    dialect, kwargs, current = case["dialect"], dict(case["kwargs"]), [0.0]
    keras.config.set_floatx(case["dtype"])
    initial = np.array(case["params"], case["dtype"])
    param = keras.Variable(initial, name="p") if dialect == "keras" else tf.Variable(initial)
    if case["learning_rates"]:
        kwargs["learning_rate"] = (lambda: current[0]) if dialect == "tf1" else 1.0
    optimizer = optimizer_class(dialect, case["optimizer"])(**kwargs)
    for rate, ids, values in inputs(case):
        current[0] = rate
        if rate is not None and dialect != "tf1":
            optimizer.learning_rate = rate
        gradient = tf.constant(values)
        if ids is not None:
            gradient = tf.IndexedSlices(
                gradient, tf.constant(ids), tf.constant(initial.shape, tf.int64)
            )
        optimizer.apply_gradients([(gradient, param)])
        if dialect == "keras":
            slots = {v.name[2:]: v for v in optimizer.variables if v.name.startswith("p_")}
        else:
            slots = {name: optimizer.get_slot(param, name) for name in optimizer.get_slot_names()}
        yield param.numpy(), {name: slot.numpy() for name, slot in slots.items()}
    keras.config.set_floatx("float32")


def run_paddle(case):
    import paddle

    paddle.set_default_dtype(case["dtype"])
    initial = np.array(case["params"], case["dtype"])
    layer = paddle.nn.Embedding(*initial.shape, sparse=True)
    param = layer.weight
    param.set_value(initial)
    kwargs = case["kwargs"] | ({"learning_rate": 1.0} if case["learning_rates"] else {})
    optimizer = optimizer_class("paddle", case["optimizer"])(parameters=[param], **kwargs)
    for rate, ids, values in inputs(case):
        if rate is not None:
            optimizer.set_lr(rate)
        read = param if ids is None else layer(paddle.to_tensor(ids))
        (read * paddle.to_tensor(values)).sum().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        slots = {
            key.removeprefix(f"{param.name}_").rpartition("_")[0]: value.numpy()
            for key, value in optimizer.state_dict().items()
            if "_pow_acc" not in key
        }
        yield param.numpy(), slots
    paddle.set_default_dtype("float32")


def run_fbgemm(case):
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    initial, kwargs = torch.tensor(case["params"]), dict(case["kwargs"])
    kwargs["weight_decay_mode"] = tbe.WeightDecayMode[
        kwargs.get("weight_decay_mode", "none").upper()
    ]
    bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*initial.shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType[case["optimizer"]],
        stochastic_rounding=False,
        **kwargs,
    )
    (table,), ((accumulator,),) = bags.split_embedding_weights(), bags.split_optimizer_states()
    table.copy_(initial)
    for rate, ids, values in inputs(case):
        if rate is not None:
            bags.set_learning_rate(rate)
        bags(torch.tensor(ids), torch.arange(len(ids) + 1)).backward(torch.tensor(values))
        yield table.numpy().copy(), {"momentum1": accumulator.numpy().copy()}


def record(case):
    run = dict(torch=run_torch, paddle=run_paddle, fbgemm=run_fbgemm).get(
        case["dialect"], run_tensorflow
    )
    steps = [
        step | dict(params=params.tolist(), slots={k: v.tolist() for k, v in slots.items()})
        for (params, slots), step in zip(run(case), case["steps"], strict=True)
    ]
    package = importlib.import_module(PACKAGES[case["dialect"]])
    return case | dict(steps=steps, recorded_with=f"{package.__name__} {package.__version__}")


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(json.dumps([record(case) for case in json.loads(source.read_text())]))
