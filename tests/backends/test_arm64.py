"""Every kind of kernel compiles for ARM64 processors. `.ci/arm64` runs some under emulation."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from llvmlite import binding, ir

import optim_rules as rules
from optim_rules import sparse
from optim_rules._backends import cpu
from optim_rules._backends.cpu import compiler, pages, threads

PROCESSORS = {
    "apple-m1": "arm64-apple-darwin",
    "neoverse-n1": "aarch64-unknown-linux-gnu",  # Graviton 2
    "neoverse-v1": "aarch64-unknown-linux-gnu",  # Graviton 3, which has SVE
}
# The JIT finds only what the process has loaded, and that need not include a compiler's runtime.
LIBC = {"bzero", "cosf", "free", "madvise", "malloc", "memcpy", "memset", "powf", "sched_yield"}


def loss(params, ids):
    rows = params["large"][ids[:, 0]] + sparse.embedding_bag(params["large"], ids)
    return jnp.sum(rows.astype("float32") ** 2) + params["small"][ids % 4].sum() + params["w"].sum()


def generated(dtype):
    """The kernels of a Trainer's steps, as `(kind, code)`, and the code that they share."""
    shared, found = ir.Module(), []
    threads.define(shared)
    pages.define(shared)
    params = {
        "large": jnp.ones((40_000, 70), dtype),
        "small": jnp.ones((4, 70)),
        "w": jnp.ones(2**15),
    }
    ids = jnp.zeros((64, 3), "int32")
    with pytest.MonkeyPatch.context() as patch, jax.numpy_dtype_promotion("standard"):
        patch.setattr(compiler, "register", lambda x, kind: found.append((kind, str(x))) or kind)
        patch.setattr(cpu, "_generate", cpu._generate.__wrapped__)
        for tx in (rules.adamw(optax.cosine_decay_schedule(0.1, 9)), rules.dialects.keras.lion()):
            trainer = sparse.Trainer(loss, tx, ["large", "small"])
            run = jax.eval_shape(trainer.init, params)
            jax.jit(trainer.step).lower(run, ids)
    jax.clear_caches()  # They hold calls of kernels that were never registered.
    return {("shared", str(shared)), *found}


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels are for CPUs")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])  # The small table is float32.
def test_kernels_compile_for_apples_and_gravitons_processors(dtype):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    modules = generated(dtype)
    kinds = "group_ids number_ids map_rows pool_rows step_elements step_rows sum_rows".split()
    assert {kind for kind, _ in modules} >= set(kinds)
    for processor, triple in PROCESSORS.items():
        target = binding.Target.from_triple(triple)
        machine = target.create_target_machine(processor, codemodel="small")  # Calls have names.
        for kind, text in modules:
            module = binding.parse_assembly(text, binding.create_context())
            module.triple, module.data_layout = triple, str(machine.target_data)
            called = set(re.findall(r"\tbl\t_?(\w+)", machine.emit_assembly(module)))
            assert called and called <= LIBC | {threads.SHARE, pages.ADVISE}, (processor, kind)
