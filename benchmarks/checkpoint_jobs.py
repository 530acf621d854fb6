"""A model, a source and a hook for `benchmarks.checkpoints`."""

import json
import time
from pathlib import Path

import gin
import numpy as np

import trainer
from benchmarks import data
from trainer.base.hashing import scramble
from trainer.sources.base import Locality, Rows

_STRIDE = 7_368_787  # a prime, which scatters the common ids


@gin.configurable
class ZipfClicks(trainer.Source):
    """Ids whose chance falls with their rank. To `fill` keyed tables, each comes in turn first."""

    def __init__(self, ids: int, fill: bool) -> None:
        self._ids, self._filling = ids, ids * fill

    def __len__(self) -> int:
        return 10**10

    def read(self, indices: np.ndarray) -> Rows:
        features = {}
        for number, name in enumerate(data.COLUMNS):
            uniform = (scramble(indices.astype(np.uint64), number) >> np.uint64(40)) / 2**24
            ranks = np.where(indices < self._filling, indices, np.exp(uniform * np.log(self._ids)))
            features[name] = (ranks.astype(np.int64) * _STRIDE % self._ids).astype(np.int32)
        return features, features[data.COLUMNS[0]] % 2

    def read_locality(self) -> Locality:
        return Locality(shuffle=False)


@gin.configurable
class Diary(trainer.Hook):
    """On the master: the step, the time and whether a write is under way, a line each.

    It ends the job once a file appears beside that one.
    """

    every_steps = 8

    def __init__(self, train_dir: str) -> None:
        self._folder = Path(train_dir)

    def after_step(self, report: trainer.Report) -> None:
        if not report.is_master:
            return
        is_writing = any(self._folder.glob(".saving-*"))
        with self._folder.with_suffix(".steps").open("a") as file:
            print(json.dumps([report.step, time.monotonic(), is_writing]), file=file)
        if self._folder.with_suffix(".stop").exists():
            report.request_stop()
