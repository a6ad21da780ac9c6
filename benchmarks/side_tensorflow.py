"""TensorFlow's own kernels, called directly inside one compiled graph."""

from typing import Any

import tensorflow as tf
from workloads import DECAY, EPSILON, MOMENTUM, RATE, Runner, Work

VERSION = tf.__version__
PLATFORM = "gpu" if tf.config.list_physical_devices("GPU") else "cpu"


def kernel(rule: str) -> tuple[str, Any, dict[str, float]]:
    """The kernel's name, its slots with their first values, and its other inputs."""
    rms = dict(rho=DECAY, epsilon=EPSILON, momentum=MOMENTUM)
    return {
        "momentum": ("Momentum", dict(accum=0), dict(momentum=MOMENTUM)),
        "rmsprop": ("RMSProp", dict(ms=1, mom=0), rms | dict(momentum=0.0)),
        "rmsprop_momentum": ("RMSProp", dict(ms=1, mom=0), rms),
        "centered_momentum": ("CenteredRMSProp", dict(ms=1, mg=0, mom=0), rms),
        "adadelta": ("Adadelta", dict(accum=0, accum_update=0), dict(rho=DECAY, epsilon=EPSILON)),
        "adagrad": ("Adagrad", dict(accum=0.1), {}),
        "adam": ("Adam", dict(m=0, v=0), dict(beta1=0.9, beta2=0.999, epsilon=EPSILON)),
    }[rule]


def build(side: str, work: Work) -> Runner:
    name, first_values, inputs = kernel(work.rule)
    shape = work.rows, work.width
    leaves = [
        {"var": tf.Variable(work.table())}
        | {slot: tf.Variable(tf.fill(shape, float(value))) for slot, value in first_values.items()}
        for _ in range(work.tables)
    ]
    gradients = [tf.Variable(work.gradient()) for _ in leaves]
    batches = [tf.constant(0)] if work.kind == "dense" else list(map(tf.constant, work.batches()))
    count = tf.Variable(0.0)

    @tf.function
    def step(ids: Any) -> Any:
        options = dict(inputs, lr=RATE)
        if name == "Adam":
            t = count.assign_add(1.0)
            options.update(beta1_power=0.9**t, beta2_power=0.999**t)
        looked_up = []
        for i, (leaf, gradient) in enumerate(zip(leaves, gradients)):
            if work.kind == "train":
                with tf.GradientTape() as tape:
                    looked_up.append(tf.gather(leaf["var"], ids[i]))
                    loss = tf.reduce_sum(looked_up[-1] * gradient)
                looked_up.append(loss)
                gradient = tape.gradient(loss, leaf["var"]).values
            options.update({key: variable.handle for key, variable in leaf.items()})
            if work.kind == "dense":
                getattr(tf.raw_ops, f"ResourceApply{name}")(grad=gradient, **options)
            else:
                unique, places = tf.unique(ids[i])
                rows = tf.math.unsorted_segment_sum(gradient, places, tf.shape(unique)[0])
                getattr(tf.raw_ops, f"ResourceSparseApply{name}")(
                    grad=rows, indices=unique, **options
                )
        return looked_up

    graph = step.get_concrete_function(batches[0])

    def advance(i: int) -> None:
        graph(batches[i % len(batches)])
        if PLATFORM == "gpu":
            tf.test.experimental.sync_devices()

    return Runner(advance, lambda ids: tf.gather(leaves[0]["var"], ids).numpy(), {})
