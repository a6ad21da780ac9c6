"""The pairs that are timed, by section."""

from typing import NamedTuple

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
)
LOOKUPS = {
    "single ids": {},
    "single ids, uniform": dict(spread="uniform"),
    "bags of 20": dict(ids=40_960, bag=20),
    "26 tables, bags of 4": dict(rows=100_000, width=32, tables=26, bag=4),
}
RECOMMENDER = Work("adam", "recommender", rows=100_000, width=32, tables=26)
SPREADS = "skewed", "uniform"
DENSE_RULES = "momentum", "rmsprop", "centered_momentum", "adadelta", "adagrad", "adam"
DENSE_PEERS = dict(optax="ours", pytorch="as_pytorch_fused", tensorflow="as_tensorflow_fused")


def against(peer, ours, rules, kind="update", spreads=SPREADS, agree_for=3):
    return [
        Comparison(
            f"{NAMES[rule]}, {spread}", ours, Work(rule, kind, spread=spread), peer, agree_for
        )
        for rule in rules
        for spread in spreads
    ]


def dense(**shape):
    return [
        Comparison(NAMES[rule], ours, Work(rule, "dense", **shape), peer)
        for rule in DENSE_RULES
        for peer, ours in DENSE_PEERS.items()
    ]


def sweep(field, values, **fixed):
    return [
        Comparison(f"{field} = {value:,}", "ours", Work(**fixed, **{field: value}), "optax", 1)
        for value in values
    ]


SECTIONS = {
    "sparse": [
        *against("optax", "ours", ["rmsprop_momentum"], agree_for=1),
        *against("optax_given", "ours", ["rmsprop_momentum"], spreads=["skewed"], agree_for=1),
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
        *against(
            "optax",
            "exact",
            ["momentum", "rmsprop_momentum", "adadelta", "adagrad", "adam", "adamw"],
            "train",
            ["skewed"],
        ),
        *against("optax_scheduled", "exact_scheduled", ["momentum", "adamw"], "train", ["skewed"]),
        *(
            Comparison(
                f"{NAMES[rule]}, long gaps",
                f"exact{rate}",
                Work(rule, "train", cycle=256),
                f"optax{rate}",
            )
            for rule, rate in [
                ("momentum", ""),
                ("adam", ""),
                ("momentum", "_scheduled"),
                ("adamw", "_scheduled"),
            ]
        ),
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
    "leaves": dense(rows=64, tables=400),
}
