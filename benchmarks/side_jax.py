"""The sides that run on JAX's default device: this library's modes, and Optax."""

import functools
import itertools
import os
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import DECAY, EPSILON, MOMENTUM, RATE, Runner, Work

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import caffe2, pytorch, tf1


def optimizer(library: Any, rule: str, rate: Any = RATE) -> Any:
    """The rule from `optax` or `optim_rules`, which share their arguments."""
    rms = dict(decay=DECAY, eps=EPSILON)
    return {
        "momentum": lambda: library.sgd(rate, MOMENTUM),
        "rmsprop": lambda: library.rmsprop(rate, **rms),
        "rmsprop_momentum": lambda: library.rmsprop(rate, momentum=MOMENTUM, **rms),
        "centered_momentum": lambda: library.rmsprop(rate, centered=True, momentum=MOMENTUM, **rms),
        "adadelta": lambda: library.adadelta(rate, DECAY, EPSILON),
        "adagrad": lambda: library.adagrad(rate, 0.0, EPSILON),
        "adam": lambda: library.adam(rate, eps=EPSILON),
        "adamw": lambda: library.adamw(rate, eps=EPSILON),
        "lion": lambda: optax.lion(rate),
        "adam_l2": lambda: optax.chain(optax.add_decayed_weights(1e-4), optax.adam(rate)),
        "adam_injected": lambda: optax.inject_hyperparams(optax.adam)(rate, eps=EPSILON),
    }[rule]()


def dialect(side: str, work: Work) -> Any:
    """The rule as the peer named in `side` computes it."""
    momentum = MOMENTUM * work.rule.endswith("_momentum")
    centered = work.rule.startswith("centered")
    kind = "rmsprop" if momentum else work.rule
    adam = pytorch.adam if work.kind == "dense" else pytorch.sparse_adam
    return {
        ("as_tensorflow", "rmsprop"): tf1.rmsprop(
            RATE, DECAY, momentum, EPSILON, centered=centered
        ),
        ("as_tensorflow", "adam"): tf1.adam(RATE, epsilon=EPSILON),
        ("as_tensorflow", "adagrad"): tf1.adagrad(RATE),
        ("as_pytorch", "rmsprop"): pytorch.rmsprop(RATE, DECAY, EPSILON, 0, momentum, centered),
        ("as_pytorch", "adam"): adam(RATE, eps=EPSILON),
        ("as_pytorch", "adagrad"): pytorch.adagrad(RATE, eps=EPSILON),
        ("as_pytorch", "rowwise_adagrad"): caffe2.rowwise_adagrad(RATE, EPSILON),
        ("in_turn", "momentum"): caffe2.sgd(RATE, MOMENTUM),
    }.get((side.removesuffix("_loss"), kind)) or optimizer(rules, work.rule)


def recommender_loss(params: Any, ids: Any, features: jax.Array) -> Any:
    """Pooled embeddings and dense features through a two-layer network, to a click."""
    features = features[: len(features) // 4]  # Four ids a table for each example.
    dense = features[:, :13]
    pooled = params["tables"]
    if ids is not None:
        pooled = [t[i.reshape(len(dense), -1)].mean(1) for t, i in zip(pooled, ids)]
    x = jnp.concatenate([*pooled, dense], axis=1)
    for kernel in params["layers"][:-1]:
        x = jax.nn.relu(x @ kernel)
    logits = (x @ params["layers"][-1])[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits, features[:, 13] > 0).mean(), None


def lookup_loss(params: Any, ids: Any, gradient: jax.Array) -> Any:
    """Returns the rows, as a peer's forward pass does, and gives them a known gradient."""
    bags = [i.reshape(len(gradient), -1) for i in ids]
    rows = [table[i].sum(1) for table, i in zip(params["tables"], bags)]
    penalty = sum(jnp.vdot(x, x) for x in params["leaves"])
    return sum(jnp.vdot(r, gradient) for r in rows) + penalty, rows


def build(side: str, work: Work) -> Runner:
    """Sides: optax, optax_given (a ready dense gradient), ours, in_turn and as_<peer>.

    The side "layers" is the recommender given its pooled rows, and returning their gradient.
    The side "trainer" is stock Optax in the Trainer, and may add _lazy, _flushed or _scheduled.
    The side "jit" is a dense Optax step under `sparse.jit`, and may add _scheduled or _donated.
    With _loss a step returns the loss, as the Trainer's does. With _fused it is `apply_gradients`.
    """
    side, fused = side.removesuffix("_fused"), side.endswith("_fused")
    on_optax = side.startswith("optax")
    rate = optax.cosine_decay_schedule(RATE, 100_000) if "scheduled" in side else RATE
    tx = optimizer(optax, work.rule, rate) if on_optax else dialect(side, work)
    params = {"tables": [jnp.array(work.table()) for _ in range(work.tables)]}
    if work.kind == "train":
        params["leaves"] = [jnp.ones(4096) for _ in range(work.leaves)]
    given: Any = jnp.array(work.gradient())
    batches: Any = (
        [None] if work.kind == "dense" else [list(map(jnp.array, b)) for b in work.batches()]
    )
    if side == "optax_given":
        given = jnp.zeros((work.rows, work.width)).at[batches[0][0]].add(given)
    if work.kind == "dense" or side == "optax_given":
        given = [given + 0 for _ in range(work.tables)]
    if work.kind == "recommender":
        sizes = work.tables * work.width + 13, 256, 128, 1
        shapes = itertools.pairwise(sizes)
        params["layers"] = [jax.random.normal(jax.random.key(0), s) / s[0] ** 0.5 for s in shapes]

    if side == "layers":
        params["tables"] = [table[: work.ids // 4] for table in params["tables"]]

    def gradient(params: Any, state: Any, ids: Any, given: Any) -> Any:
        if side == "layers":
            grads, _ = jax.grad(recommender_loss, has_aux=True)(params, None, given)
            return grads | {"tables": [None] * work.tables}, grads["tables"]
        if isinstance(given, list):
            return {"tables": given}, None
        if work.kind == "update":
            if on_optax:
                pairs = zip(params["tables"], ids)
                return {"tables": [jnp.zeros_like(t).at[i].add(given) for t, i in pairs]}, None
            options: Any = dict(num_rows=work.rows, sum_duplicates=side != "in_turn")
            return {"tables": [sparse.RowSparse.from_rows(i, given, **options) for i in ids]}, None
        loss = lookup_loss if work.kind == "train" else recommender_loss
        by_row = functools.partial(sparse.value_and_grad, tables="tables")
        differentiate: Any = jax.value_and_grad if on_optax else by_row
        (value, rows), grads = differentiate(loss, has_aux=True)(params, ids, given)
        return grads, (value, rows) if side.endswith("loss") else rows

    def step(params: Any, state: Any, ids: Any, given: Any) -> Any:
        grads, output = gradient(params, state, ids, given)
        if fused:
            return *rules.apply_gradients(tx, grads, state, params), output
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, output

    if side == "dispatch":  # A step that computes nothing.
        step = lambda params, state, *_: (params, state, None)  # noqa: E731
    if side.startswith("jit"):
        return build_jit(side, optimizer(optax, work.rule, rate), params, batches, given)
    if side.startswith("trainer"):
        return build_trainer(side, optimizer(optax, work.rule, rate), params, batches, given)
    live = [params, tx.init(params)]
    started = time.perf_counter()
    lowered = jax.jit(step, donate_argnums=(0, 1), keep_unused=side == "dispatch").lower(
        *live, batches[0], given
    )
    compiled, facts = facts_of(lowered, started)

    def advance(i: int) -> None:
        *live[:], _ = compiled(*live, batches[i % len(batches)], given)
        live[0]["tables"][-1].block_until_ready()

    return Runner(advance, lambda ids: np.asarray(live[0]["tables"][0][ids]), facts)


def facts_of(lowered: Any, started: float) -> tuple[Any, dict[str, float]]:
    compiled = lowered.compile()
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    facts = dict(
        compile_s=time.perf_counter() - started,
        scratch_mb=memory.temp_size_in_bytes / 1e6,
        peak_mb=(held + memory.temp_size_in_bytes) / 1e6,
    )
    return compiled, facts


def build_trainer(side: str, tx: Any, params: Any, batches: Any, given: Any) -> Runner:
    options: Any = dict(has_aux=True, exact="lazy" not in side)
    trainer = sparse.Trainer(lambda p, batch: lookup_loss(p, *batch), tx, "tables", **options)
    live, started = [trainer.init(params)], time.perf_counter()
    step = jax.jit(trainer.step, donate_argnums=0).lower(live[0], (batches[0], given))
    facts = facts_of(step, started)[1]

    def advance(i: int) -> None:
        live[0], _ = trainer.step(live[0], (batches[i % len(batches)], given))
        live[0] = trainer.flush(live[0]) if "flushed" in side else live[0]
        live[0].stored["tables"][-1].block_until_ready()

    return Runner(advance, lambda ids: np.asarray(trainer.params(live[0])["tables"][0][ids]), facts)


def build_jit(side: str, tx: Any, params: Any, batches: Any, given: Any) -> Runner:
    @sparse.jit(donate_argnums=(0, 1) if "donated" in side else ())
    def step(params: Any, state: Any, ids: Any, given: Any) -> Any:
        result, grads = jax.value_and_grad(lookup_loss, has_aux=True)(params, ids, given)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, result

    live, started = [params, tx.init(params)], time.perf_counter()
    facts = facts_of(step.lower(*live, batches[0], given), started)[1]

    def advance(i: int) -> None:
        *live[:], (loss, _) = step(*live, batches[i % len(batches)], given)
        loss.block_until_ready()

    return Runner(advance, lambda ids: np.asarray(live[0]["tables"][0][ids]), facts)


def describe() -> dict[str, Any]:
    """The device, and its bandwidth when reading and writing an array far larger than a cache."""
    x, times = jnp.ones(2**29, jnp.float32), []
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    for _ in range(12):
        started = time.perf_counter()
        x = increment(x).block_until_ready()
        times.append(time.perf_counter() - started)
    platform, device = jax.default_backend(), jax.devices()[0].device_kind
    return dict(
        platform=platform,
        device=f"{os.cpu_count()} CPU cores" if platform == "cpu" else device,
        versions=dict(jax=jax.__version__, optax=optax.__version__),
        bytes_per_s=2 * x.nbytes / float(np.median(times[2:])),
    )
