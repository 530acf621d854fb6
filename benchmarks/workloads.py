"""What is measured: each workload's contenders, their settings, and what is compared."""

import dataclasses

from benchmarks.order import ACCURACY, AUC, Target
from benchmarks.peer import Peer
from benchmarks.product import Product

OURS = "trainer"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Our speed over that of the fastest of `others`."""

    label: str
    others: tuple[str, ...]
    ours: str = OURS


@dataclasses.dataclass(frozen=True)
class Workload:
    """`memory` names our contender and the TensorFlow peer whose memory it is compared with.

    Those `to_accuracy` also train to the `target`. The timed window is so many `windows` long.
    """

    name: str
    title: str
    contenders: tuple[Product | Peer, ...]
    comparisons: tuple[Comparison, ...]
    memory: tuple[str, str]
    to_accuracy: tuple[str, ...] = ()
    target: Target = ACCURACY
    windows: int = 1


def _against(name: str) -> Comparison:
    return Comparison(name, (name,))


_ONEDNN, _HUGE = "TF_ENABLE_ONEDNN_OPTS", "THP_MEM_ALLOC_ENABLE"
_KERAS, _TORCH = "Keras, tuned", "PyTorch"
_PS, _MIRRORED, _SYNC = (
    "ParameterServerStrategy",
    "MultiWorkerMirroredStrategy",
    "SyncReplicasOptimizer",
)
_SHARING = {"intra": 1, "inter": 0, "xla": False}

_REC, _TUNED = "TorchRec", "trainer, one intra-op thread"
_MODES = {f"trainer, {mode}": mode for mode in ("async", "sync", "allreduce", "hybrid")}
# At the default, it holds two deltas.
_CLICK_WINDOWS = 7

WORKLOADS = (
    Workload(
        "clicks",
        "Clicks, one process",
        (
            Product(OURS, "memory", 120_000),
            Product(_TUNED, "memory", 120_000, None, ("Devices.intra_op_threads = 1",)),
            Peer(
                _REC,
                "torch_rec",
                {"threads": 2, "compile": False, _HUGE: 1},
                ({"threads": 1}, {"compile": True}, {"OMP_WAIT_POLICY": "ACTIVE"}, {_HUGE: 0}),
                "torch",
            ),
        ),
        (
            _against(_REC),
            Comparison(f"one intra-op thread over {_REC}", (_REC,), _TUNED),
        ),
        (OURS, _REC),
        (OURS, _TUNED, _REC),
        AUC,
        _CLICK_WINDOWS,
    ),
    Workload(
        "clicks2",
        "Clicks, 2 workers",
        (
            *(Product(name, "memory", 80_000, mode) for name, mode in _MODES.items()),
            Peer(
                _REC,
                "torch_rec",
                {"threads": 1, "compile": False, "sharding": "table_wise", _HUGE: 1},
                ({"sharding": "column_wise"}, {"threads": 2}, {_HUGE: 0}),
                "torch",
            ),
        ),
        tuple(Comparison(f"{mode} over {_REC}", (_REC,), name) for name, mode in _MODES.items()),
        ("trainer, async", _REC),
        (*_MODES, _REC),
        AUC,
        _CLICK_WINDOWS,
    ),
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
            _against("Keras, defaults"),
            _against(_KERAS),
            _against(_TORCH),
            Comparison("the same step with no input", ("trainer, no input",)),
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
        (Comparison("the faster of Keras and PyTorch", (_KERAS, _TORCH)),),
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
        (_against(_PS),),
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
        (_against(_MIRRORED), _against("PyTorch DDP")),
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
        (_against(_SYNC),),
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
        (_against("Estimator"),),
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
                Comparison(f"{kind} over memory", ("trainer, memory",), f"trainer, {kind}")
                for kind in ("CSV", "Parquet", "TFRecord")
            ),
            *(
                Comparison(f"{kind} over tf.data", (f"tf.data, {kind}",), f"trainer, {kind}")
                for kind in ("CSV", "TFRecord")
            ),
        ),
        ("trainer, CSV", "tf.data, CSV"),
    ),
)
