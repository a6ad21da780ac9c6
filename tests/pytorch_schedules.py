"""The schedulers that are recorded from PyTorch, and how to build the real ones."""

STEPS = 24
CLASSES = dict(
    step_lr="StepLR",
    multi_step_lr="MultiStepLR",
    exponential_lr="ExponentialLR",
    constant_lr="ConstantLR",
    linear_lr="LinearLR",
    polynomial_lr="PolynomialLR",
    cosine_annealing_lr="CosineAnnealingLR",
    cosine_annealing_warm_restarts="CosineAnnealingWarmRestarts",
    one_cycle_lr="OneCycleLR",
    sequential_lr="SequentialLR",
)
WARM_UP = ("linear_lr", dict(start_factor=0.01, total_iters=4))
RESTARTS = ("cosine_annealing_warm_restarts", dict(T_0=2, T_mult=2, eta_min=0.01))
DECAY = ("exponential_lr", dict(gamma=0.9))
CASES = {
    "step": ("step_lr", dict(step_size=7)),
    "milestones": ("multi_step_lr", dict(milestones=[9, 0, 4, 4, 99], gamma=0.5)),
    "no milestones": ("multi_step_lr", dict(milestones=[])),
    "exponential": DECAY,
    "constant": ("constant_lr", {}),
    "linear": ("linear_lr", {}),
    "linear down": ("linear_lr", dict(start_factor=1.0, end_factor=0.0, total_iters=19)),
    "linear, no length": ("linear_lr", dict(total_iters=0)),
    "polynomial": ("polynomial_lr", {}),
    "root": ("polynomial_lr", dict(total_iters=17, power=0.5)),
    "cosine, past T_max": ("cosine_annealing_lr", dict(T_max=7, eta_min=0.02)),
    "restarts": ("cosine_annealing_warm_restarts", dict(T_0=5)),
    "longer restarts": RESTARTS,
    "one cycle": ("one_cycle_lr", dict(total_steps=STEPS)),
    "by epochs": ("one_cycle_lr", dict(epochs=4, steps_per_epoch=6, anneal_strategy="linear")),
    "three phases": (
        "one_cycle_lr",
        dict(total_steps=STEPS, three_phase=True, div_factor=5.0, base_momentum=0.5),
    ),
    "no rise": ("one_cycle_lr", dict(total_steps=STEPS, pct_start=0.0, final_div_factor=10.0)),
    "short rise": ("one_cycle_lr", dict(total_steps=STEPS, pct_start=0.02, three_phase=True)),
    "no fall": ("one_cycle_lr", dict(total_steps=STEPS, pct_start=1.0, cycle_momentum=False)),
    "sequence": ("sequential_lr", dict(schedulers=[WARM_UP, RESTARTS, DECAY], milestones=[4, 15])),
    "skipped warm-up": ("sequential_lr", dict(schedulers=[WARM_UP, DECAY], milestones=[0])),
}


def build_real(optimizer, name, kwargs):
    from torch.optim import lr_scheduler

    if name == "sequential_lr":
        kwargs = kwargs | {"schedulers": [build_real(optimizer, *s) for s in kwargs["schedulers"]]}
    if name == "one_cycle_lr":
        kwargs = kwargs | {"max_lr": [group["lr"] for group in optimizer.param_groups]}
    return getattr(lr_scheduler, CLASSES[name])(optimizer, **kwargs)
