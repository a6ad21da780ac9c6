"""Our own optimizers as data: primitives, chains of them, and their state."""
