"""Running Keras 3's own `fit` under `sparse.jit`."""

from typing import Any

from optim_rules._jit import jit


def jit_keras(model: Any) -> None:
    """Makes `fit` and `train_on_batch` cost the rows that they read, with the same results.

    Call it after `compile`. All else, such as `evaluate`, callbacks and saving, works as before.

    Args:
        model: a Keras 3 model on the JAX back end.
    """
    if not hasattr(model, "jax_state_sync") and not hasattr(model, "state_sync"):
        raise TypeError(
            f"jit_keras takes a Keras 3 model on the JAX back end, got {type(model).__name__}."
        )
    if not model.compiled:
        raise ValueError("Call model.compile first, and then sparse.jit_keras(model).")
    make_stock = type(model).make_train_function

    def make_train_function(force: bool = False) -> None:
        if model.train_function is not None and not force:
            return
        if model.run_eagerly or not model.jit_compile:
            make_stock(model, force)
            return
        # Without `jit_compile`, Keras calls the step as it finds it, once for each batch.
        own = vars(model).get("train_step")
        model.train_step = jit(model.train_step, donate_argnums=0)
        model.jit_compile = False
        try:
            make_stock(model, force)
        finally:
            model.jit_compile = True
            del model.train_step
            if own:
                model.train_step = own

    model.make_train_function = make_train_function
    make_train_function(force=True)
