"""A distributed trainer for TensorFlow that survives the loss of any process."""

import importlib
from typing import Any

# Names load on first use, because TensorFlow takes seconds to import and `--help` must not.
_PUBLIC = {
    "Trainer": "training",
    "Result": "result",
    "TaskSpec": "cluster",
    "Devices": "devices",
    "Model": "model",
    "Context": "model",
    "Metric": "metrics",
    "Schema": "schema",
    "Feature": "schema",
    "Hook": "hooks",
    "Report": "hooks",
    "EarlyStopping": "hooks",
    "WarmStart": "warm_start",
    "BatchQueue": "pipeline.batch_queue",
    "SGD": "optimizers",
    "Momentum": "optimizers",
    "Adagrad": "optimizers",
    "Adam": "optimizers",
    "Ftrl": "optimizers",
    "ExponentialDecay": "schedules",
    "CosineDecay": "schedules",
    "PiecewiseConstant": "schedules",
    "Source": "sources.base",
    "ArraySource": "sources.arrays",
    "DigitsSource": "sources.digits",
    "IdxSource": "sources.idx",
    "TableSource": "sources.table",
    "TFRecordSource": "sources.tfrecord",
    "NpzSource": "sources.npz",
    "DatasetSource": "sources.dataset",
    "YouTube8MSource": "sources.youtube8m",
    "WideAndDeep": "models.wide_and_deep",
    "KerasModel": "models.keras_adapter",
    "VideoLogistic": "models.youtube8m",
    "VideoMixtureOfExperts": "models.youtube8m",
    "FrameLevelModel": "models.youtube8m",
    "MLP": "models.images",
    "CNN": "models.images",
    "TrainerError": "errors",
    "ConfigError": "errors",
    "DataError": "errors",
}

__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainer.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return __all__
