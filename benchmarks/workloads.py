"""What is measured: each workload's contenders, their settings, and the targets."""

import dataclasses

from benchmarks.peer import Peer
from benchmarks.product import Product

MOST_MEMORY = 1.2
OURS = "trainer"


@dataclasses.dataclass(frozen=True)
class Target:
    """Our speed over that of the fastest of `others` should be at `least` this."""

    label: str
    others: tuple[str, ...]
    least: float | None
    ours: str = OURS


@dataclasses.dataclass(frozen=True)
class Workload:
    """`memory` names our contender and the TensorFlow peer whose memory it is held to."""

    name: str
    title: str
    contenders: tuple[Product | Peer, ...]
    targets: tuple[Target, ...]
    memory: tuple[str, str]
    to_accuracy: tuple[str, ...] = ()


def _against(name: str, least: float) -> Target:
    return Target(name, (name,), least)


_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_KERAS, _TORCH = "Keras, tuned", "PyTorch"
_PS, _MIRRORED, _SYNC = (
    "ParameterServerStrategy",
    "MultiWorkerMirroredStrategy",
    "SyncReplicasOptimizer",
)
_SHARING = {"intra": 1, "inter": 0, "xla": False}

WORKLOADS = (
    Workload(
        "mlp",
        "MLP, one process",
        (
            Product(OURS, "mlp", 70_000),
            Product("trainer, no input", "mlp", 70_000, None, ("Trainer.synthetic_input = True",)),
            Peer("Keras, defaults", "keras_fit", {"model": "mlp"}),
            Peer(
                _KERAS,
                "keras_fit",
                {"model": "mlp", "steps": 50, "xla": True},
                ({"xla": False, _ONEDNN: 1}, {"inter": 1}),
            ),
            Peer(
                _TORCH,
                "pytorch",
                {"model": "mlp", "threads": 2, "compile": False},
                ({"threads": 1},),
                "torch",
            ),
        ),
        (
            _against("Keras, defaults", 1.5),
            _against(_KERAS, 1.3),
            _against(_TORCH, 1.3),
            Target("the same step with no input", ("trainer, no input",), 0.95),
        ),
        (OURS, _KERAS),
        (OURS, _KERAS, _TORCH),
    ),
    Workload(
        "cnn",
        "CNN, one process",
        (
            Product(OURS, "cnn", 3_500),
            Peer(
                _KERAS,
                "keras_fit",
                {"model": "cnn", "steps": 10, "xla": False, _ONEDNN: 1},
                ({"xla": True},),
            ),
            Peer(
                _TORCH,
                "pytorch",
                {"model": "cnn", "threads": 2, "compile": False, "channels_last": True},
                ({"compile": True},),
                "torch",
            ),
        ),
        (Target("the faster of Keras and PyTorch", (_KERAS, _TORCH), 1.1),),
        (OURS, _KERAS),
        (OURS, _KERAS, _TORCH),
    ),
    Workload(
        "async",
        "MLP, async, 1 ps and 2 workers",
        (
            Product(OURS, "mlp", 30_000, "async"),
            Peer(
                _PS,
                "parameter_server",
                {**_SHARING, "steps": 20, "unroll": False},
                ({"xla": True}, {_ONEDNN: 1}),
            ),
        ),
        (_against(_PS, 2),),
        (OURS, _PS),
        (OURS, _PS),
    ),
    Workload(
        "allreduce",
        "MLP, all-reduce, 2 workers",
        (
            Product(OURS, "mlp", 35_000, "allreduce"),
            Peer(
                _MIRRORED,
                "multi_worker",
                {**_SHARING, "steps": 25, _ONEDNN: 1},
                ({"xla": True}, {_ONEDNN: 0}),
            ),
            Peer(
                "PyTorch DDP",
                "pytorch",
                {
                    "model": "mlp",
                    "threads": 1,
                    "compile": False,
                    "distributed": True,
                    "static_graph": True,
                },
                ({"static_graph": False},),
                "torch",
            ),
        ),
        (_against(_MIRRORED, 2.5), _against("PyTorch DDP", 1.2)),
        (OURS, _MIRRORED),
        (OURS, _MIRRORED, "PyTorch DDP"),
    ),
    Workload(
        "sync",
        "MLP, sync, 1 ps and 2 workers",
        (
            Product(OURS, "mlp", 30_000, "sync"),
            Peer(_SYNC, "sync_replicas", {**_SHARING, _ONEDNN: 1}, ({"xla": True}, {_ONEDNN: 0})),
        ),
        (_against(_SYNC, 1.5),),
        (OURS, _SYNC),
        (OURS, _SYNC),
    ),
    Workload(
        "embeddings",
        "26 tables, async, 1 ps and 2 workers",
        (
            Product(OURS, "memory", 50_000, "async"),
            Peer(
                "Estimator",
                "estimator",
                {"intra": 1, "inter": 0},
                ({"inter": 1}, {_ONEDNN: 1}),
                "estimator",
            ),
        ),
        (_against("Estimator", 1.5),),
        (OURS, "Estimator"),
    ),
    Workload(
        "files",
        "26 tables, one process, by source",
        (
            *(
                Product(f"trainer, {kind}", kind.lower(), 80_000)
                for kind in ("memory", "CSV", "Parquet", "TFRecord")
            ),
            *(
                Peer(
                    f"tf.data, {kind}",
                    "tf_data",
                    {"format": kind.lower(), "parallel": True, "cache": kind != "CSV", _ONEDNN: 1},
                    ({"cache": kind == "CSV"}, {_ONEDNN: 0}),
                )
                for kind in ("CSV", "TFRecord")
            ),
        ),
        (
            *(
                Target(f"{kind} over memory", ("trainer, memory",), 0.9, f"trainer, {kind}")
                for kind in ("CSV", "Parquet", "TFRecord")
            ),
            *(
                Target(f"{kind} over tf.data", (f"tf.data, {kind}",), 1, f"trainer, {kind}")
                for kind in ("CSV", "TFRecord")
            ),
        ),
        ("trainer, CSV", "tf.data, CSV"),
    ),
)
