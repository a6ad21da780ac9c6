"""Moving rows to and from a row function: through XLA anywhere, or by generated CPU kernels."""
