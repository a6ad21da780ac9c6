"""The pairs that are timed, by section."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from workloads import Work


class Comparison(NamedTuple):
    """Two sides, and how many steps they must agree for before they are timed.

    A lazy rule parts from a dense one at its second step. Pairs that time different work have 0.
    """

    label: str
    ours: str
    work: Work
    peer: str
    agree_for: int = 3
    peer_work: Work | None = None


NAMES = dict(
    momentum="Momentum",
    rmsprop="RMSProp",
    rmsprop_momentum="RMSProp with momentum",
    centered_momentum="Centered RMSProp with momentum",
    adadelta="Adadelta",
    adagrad="Adagrad",
    rowwise_adagrad="Row-wise Adagrad",
    adam="Adam",
    adamw="AdamW",
    lion="Lion",
    adam_l2="Adam with L2",
    adam_injected="Adam, injected",
)
LOOKUPS: dict[str, Any] = {
    "single ids": {},
    "single ids, uniform": dict(spread="uniform"),
    "bags of 20": dict(ids=40_960, bag=20),
    "26 tables, bags of 4": dict(rows=100_000, width=32, tables=26, bag=4),
}
RECOMMENDER = Work("adam", "recommender", rows=100_000, width=32, tables=26)
LONG_GAPS = Work("adam", "train", cycle=256)
LAZY = Work(kind="train", cycle=256)
LONG_COLUMN = Work("adam", "train", 3_000_000, 1)
CROWDED = {
    "AdamW, 1,000 x 64": Work("adamw", "train", 1000),
    "AdamW, 2,000 x 16, 256 ids, 100 leaves": Work("adamw", "train", 2000, 16, 256, leaves=100),
    "Adam, 2^22 x 2, 2^21 uniform ids": Work(
        "adam", "train", 2**22, 2, 2**21, spread="uniform", cycle=4
    ),
    "Adam with L2, 2^20 x 1": Work("adam_l2", "train", 2**20, 1),
}
DOORS = dict(jit="sparse.jit", trainer="the Trainer")
SPREADS = "skewed", "uniform"
DENSE_RULES = "momentum", "rmsprop", "centered_momentum", "adadelta", "adagrad", "adam"
DENSE_PEERS = dict(optax="ours", pytorch="as_pytorch_fused", tensorflow="as_tensorflow_fused")


def against(
    peer: str,
    ours: str,
    rules: Sequence[str],
    kind: str = "update",
    spreads: Sequence[str] = SPREADS,
    agree_for: int = 3,
) -> list[Comparison]:
    return [
        Comparison(
            f"{NAMES[rule]}, {spread}", ours, Work(rule, kind, spread=spread), peer, agree_for
        )
        for rule in rules
        for spread in spreads
    ]


def dense(**shape: Any) -> list[Comparison]:
    return [
        Comparison(NAMES[rule], ours, Work(rule, "dense", **shape), peer)
        for rule in DENSE_RULES
        for peer, ours in DENSE_PEERS.items()
    ]


def sweep(field: str, values: Sequence[Any], **fixed: Any) -> list[Comparison]:
    return [
        Comparison(f"{field} = {value:,}", "ours", Work(**fixed, **{field: value}), "optax", 1)
        for value in values
    ]


SECTIONS = {
    "headline": [
        Comparison("Adam under `sparse.jit`", "jit", LONG_GAPS, "optax_loss"),
        Comparison("Adam in the Trainer", "trainer", LONG_GAPS, "optax_loss"),
        Comparison("Lazy RMSProp with momentum", "as_tensorflow_loss_fused", LAZY, "tensorflow"),
    ],
    "sparse": [
        *against("optax", "ours", ["rmsprop_momentum"], agree_for=1),
        *against("optax_given", "ours", ["rmsprop_momentum"], spreads=["skewed"], agree_for=1),
        Comparison("RMSProp with momentum, apply_gradients", "ours_fused", Work(), "optax", 1),
        *against("tensorflow", "as_tensorflow", ["rmsprop_momentum", "adadelta", "momentum"]),
        *against("pytorch", "as_pytorch", ["adam", "adagrad"]),
    ],
    "train": [
        *(
            Comparison(
                f"{NAMES[rule]}, {label}",
                "as_pytorch_fused",
                Work(rule, "train", **shape),
                "fbgemm",
            )
            for label, shape in LOOKUPS.items()
            for rule in ("adagrad", "rowwise_adagrad")
        ),
        Comparison("Recommender, Adam", "ours_fused", RECOMMENDER, "optax", 1),
        Comparison("Recommender, Adam", "ours_fused", RECOMMENDER, "layers_fused", 0),
    ],
    "exact": [
        *(
            Comparison(
                f"{NAMES[rule]}{note}, {door}",
                f"{side}{rate}",
                Work(rule, "train", cycle=256),
                f"optax{rate}_loss",
            )
            for rule, note, rate in [
                ("momentum", "", ""),
                ("rmsprop_momentum", "", ""),
                ("adam", "", ""),
                ("adamw", "", "_scheduled"),
                ("adam_injected", "", ""),
                ("lion", ", replayed", ""),
                ("adam_l2", ", replayed", ""),
            ]
            for side, door in DOORS.items()
        ),
        Comparison("Adam, a step and a flush", "trainer_flushed", Work("adam", "train"), "optax"),
    ],
    "trainer": [
        *(Comparison(label, "trainer", work, "optax_loss") for label, work in CROWDED.items()),
        Comparison(
            "Adam, 3M x 1, a step and a flush", "trainer_flushed", LONG_COLUMN, "optax_loss"
        ),
    ],
    "jit": [
        Comparison("RMSProp with momentum", "jit", Work(kind="train"), "trainer"),
        Comparison("RMSProp with momentum, donated", "jit_donated", Work(kind="train"), "trainer"),
        Comparison("Adam at long gaps", "jit", LONG_GAPS, "trainer"),
        Comparison("Adam at long gaps, donated", "jit_donated", LONG_GAPS, "trainer"),
        Comparison(
            "Scheduled AdamW at long gaps",
            "jit_scheduled",
            Work("adamw", "train", cycle=256),
            "trainer_scheduled",
        ),
        *(
            Comparison(
                f"Adagrad, {label}", "jit", Work("adagrad", "train", **LOOKUPS[label]), "trainer"
            )
            for label in ("bags of 20", "26 tables, bags of 4")
        ),
    ],
    "gaps": [
        Comparison(f"{label}, {door}", f"{side}{rate}", work, f"trainer_lazy{rate}", 1)
        for label, rate, work in [
            ("Momentum", "", Work("momentum", "train", cycle=256)),
            ("Adam", "", LONG_GAPS),
            ("Scheduled AdamW", "_scheduled", Work("adamw", "train", cycle=256)),
            ("Scheduled AdamW, width 8", "_scheduled", Work("adamw", "train", width=8, cycle=256)),
        ]
        for side, door in DOORS.items()
    ],
    "patterns": [
        Comparison("10M rows, against 1M", "ours", Work(rows=10_000_000), "ours", 0, Work()),
        Comparison("Duplicates in turn, against summed", "in_turn", Work("momentum"), "ours", 0),
        *(
            Comparison(
                f"40,960 equal ids{how}, against uniform",
                side,
                Work("momentum", ids=40_960, spread="equal"),
                side,
                0,
                Work("momentum", ids=40_960, spread="uniform"),
            )
            for side, how in (("ours", ""), ("in_turn", " in turn"))
        ),
    ],
    "scaling": [
        *sweep("rows", [1_000, 10_000, 30_000, 100_000, 1_000_000]),
        *sweep("ids", [128, 1_024, 32_768, 131_072]),
        *sweep("width", [1, 8, 64, 300, 512], rows=250_000),
        *sweep("tables", [1, 4, 26], rows=100_000),
    ],
    "dense": dense(rows=2**18),
    "leaves": [
        *dense(rows=64, tables=400),
        *(
            Comparison(
                f"{NAMES[x]}, dispatch alone",
                "dispatch",
                Work(x, "dense", 64, tables=400),
                "pytorch",
                0,
            )
            for x in ("momentum", "adagrad", "adam")
        ),
    ],
}
