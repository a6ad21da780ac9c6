"""Adam's step count from its powers of beta, which TensorFlow 1 and Paddle save in its place.

A power starts at beta and is multiplied by beta in each step, so after t steps it is beta^(t + 1).
"""

import math
import numbers
from collections.abc import Mapping

import numpy as np

# Both are keyed by "beta1" and "beta2".
Powers = Mapping[str, np.floating]
Betas = Mapping[str, float]

_DEFAULTS = {"beta1": 0.9, "beta2": 0.999}
_USUAL = (0.9, 0.95, 0.98, 0.99, 0.995, 0.997, 0.998, 0.999, 0.9995, 0.9999)


def given_betas(**betas: float | None) -> Betas:
    for name, beta in betas.items():
        if beta is not None and not (np.ndim(beta) == 0 and _is_fraction(np.asarray(beta).item())):
            raise ValueError(f"{name} must be a number in [0, 1), got {beta!r}.")
    return {name: float(beta) for name, beta in betas.items() if beta is not None}


def step_from(powers: Powers, betas: Betas) -> int | None:
    """The step, by the betas given or by defaults that reproduce a power to the last bit."""
    steps = {}
    for name, power in _live(powers).items():
        beta = betas.get(name, _DEFAULTS[name])
        step = _nearest_step(power, beta)
        if name in betas and not _fits(power, beta):
            raise ValueError(
                f"{name}={beta} is not the run's: the saved {power} is no power of it."
            )
        if step is not None and (name in betas or _is_exact(power, beta)):
            steps[f"{name}={beta}"] = step
    if len(set(steps.values())) > 1:
        raise ValueError(f"The betas give different steps, {steps}. Pass the run's own, both.")
    return next(iter(steps.values()), None)


def confirms(powers: Powers, step: int) -> bool:
    """Whether betas of up to five decimals, as people write them, give the powers at `step`."""
    roots = [(p, round(float(p) ** (1 / max(step + 1, 1)), 5)) for p in _live(powers).values()]
    return all(_nearest_step(p, beta) == step and _is_exact(p, beta) for p, beta in roots)


def underflowed(powers: Powers) -> bool:
    return not _live(powers)


def underflow_step(powers: Powers, betas: Betas) -> int:
    """The step at which the last power underflowed. Every later one has the same correction."""
    steps = [
        math.floor(math.log(_floor(power)) / math.log(beta))
        for name, power in powers.items()
        if (beta := betas.get(name, _DEFAULTS[name]))
    ]
    return max(steps, default=0)


def _is_fraction(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < 1


def _floor(power: np.floating) -> float:
    return float(np.finfo(power.dtype).tiny) * 2  # Below this it loses digits, then stops.


def _live(powers: Powers) -> Powers:
    return {name: power for name, power in powers.items() if power > _floor(power)}


def _nearest_step(power: np.floating, beta: float) -> int | None:
    rounded = power.dtype.type(beta)
    step = round(math.log(power) / math.log(rounded)) - 1 if 0 < rounded < 1 else -1
    return step if step >= 0 else None


def _fits(power: np.floating, beta: float) -> bool:
    """Allows for a kernel that rounds otherwise, unless another beta explains every bit."""
    step = _nearest_step(power, beta)
    if step is None or _is_exact(power, beta):
        return step is not None
    slack = 2 * float(np.finfo(np.float32).eps) * math.sqrt(step + 1)
    near = any(
        abs(math.remainder(math.log(power), math.log(b))) <= slack
        for b in (beta, float(np.float32(beta)))
    )
    return near and not any(_is_exact(power, other) for other in _USUAL)


def _is_exact(power: np.floating, beta: float) -> bool:
    step = _nearest_step(power, beta)
    return step is not None and np.cumprod(np.full(step + 1, beta, power.dtype))[-1] == power
