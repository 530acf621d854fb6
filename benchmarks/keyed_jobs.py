"""A model, a source and a hook for `benchmarks.keyed`."""

import json
import time
from pathlib import Path

import gin
import numpy as np
import psutil
import tensorflow as tf

import trainer
from benchmarks import data, jobs, processes
from trainer.sources.base import Locality, Rows

IDS_A_ROW, WIDTH = 8, 32
_STRIDE = 7_368_787  # a prime, so that each pass has every id once, in scattered places


@gin.configurable
class OneKeyedTable(jobs.ClickModel):
    def __init__(self, max_idle_steps: int | None = None) -> None:
        self._idle = max_idle_steps

    def forward(
        self, features: dict[str, tf.Tensor], context: trainer.Context
    ) -> dict[str, tf.Tensor]:
        vectors = context.embedding("table", features["ids"], WIDTH, max_idle_steps=self._idle)
        joined = tf.reshape(vectors, [-1, IDS_A_ROW * WIDTH])
        return {"logits": jobs.dense_logits(joined, (*data.CLICK_HIDDEN, 1))[:, 0]}


@gin.configurable
class Ids(trainer.Source):
    """First each of `count` ids in turn, and then all of them again and again in another order."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return 10**9

    def read(self, indices: np.ndarray) -> Rows:
        places = indices[:, None] * IDS_A_ROW + np.arange(IDS_A_ROW)
        ids = np.where(places < self._count, places, places * _STRIDE % self._count)
        return {"ids": ids}, ids[:, 0] % 2

    def read_locality(self) -> Locality:
        return Locality(shuffle=False)


@gin.configurable
class Log(trainer.Hook):
    """On the master: the step, the time and the ps tasks' resident megabytes, a line each."""

    every_steps = 8

    def __init__(self, train_dir: str) -> None:
        self._folder = Path(train_dir)
        self._servers: list[psutil.Process] = []

    def after_step(self, report: trainer.Report) -> None:
        if not report.is_master:
            return
        if not self._servers:
            tasks = processes.listed_tasks(self._folder)
            self._servers = [psutil.Process(pid) for pid, job in tasks.items() if job == "ps"]
        megabytes = max(server.memory_info().rss for server in self._servers) / 1e6
        with self._folder.with_suffix(".steps").open("a") as file:
            print(json.dumps([report.step, time.monotonic(), megabytes]), file=file)
