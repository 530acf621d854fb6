"""S3, Kafka and new workers: `python -m benchmarks.systems [s3] [kafka] [backlog] [joining]`.

It needs MinIO on the PATH, and the extras `test` and `benchmarks`.
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks import data, environments, product
from benchmarks.order import Order
from benchmarks.runner import show
from tests.support import harness, jobs, kafka, minio
from tests.support.server import Server

WINDOW_SECS, IDLE_SECS, DELAY_SECS = 30, 20, 0.05
CLUSTER = ["launch", "--workers=2", "--ps=1"]


@contextlib.contextmanager
def new_shell(minio_port: int | None = None) -> Iterator[tuple[harness.Shell, list[minio.Request]]]:
    """With a port, the run is in a distant bucket, whose requests are also given."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainer-benchmark-"))
        bucket = stack.enter_context(minio.new_bucket(minio_port)) if minio_port else None
        shell = stack.enter_context(harness.Shell(folder))
        if bucket:
            bucket.hold_run(shell)
            bucket.proxy.delay_secs, bucket.proxy.mirrors_weights = DELAY_SECS, False
        yield shell, bucket.proxy.requests if bucket else []


def hourly(requests: list[minio.Request], secs: float) -> dict[str, float]:
    """Counts the requests of the next seconds. Amazon prices listings as it does writes."""
    requests.clear()
    time.sleep(secs)
    writes = sum(each.method in ("PUT", "POST") or "prefix" in each.query for each in requests)
    return {"requests_an_hour": len(requests) * 3600 / secs, "of_them_writes": writes * 3600 / secs}


def speed(lines: list[str], minio_port: int | None) -> dict[str, float]:
    with new_shell(minio_port) as (shell, requests):
        _, config = product.write_config(shell.train_dir, [*lines, "Trainer.max_steps = 10000000"])
        shell.start(*CLUSTER, config)
        shell.wait_for_step(300, "worker-1")
        before = shell.beat("worker-0")
        figures = hourly(requests, WINDOW_SECS)
        after = shell.beat("worker-0")
    rate = (after["step"] - before["step"]) / (after["time"] - before["time"])
    return {"steps_per_second": rate, **figures}


def s3() -> None:
    clicks = str(environments.clicks_dir(environments.default_home()))
    order = Order(fashion_dir="", clicks_dir=clicks, folder=tempfile.mktemp(), seconds=0)
    models = {
        "MLP": product.image_config("mlp", "/usr/share/datasets/fashion-mnist"),
        "clicks": [
            *product.click_config("memory", order),
            f"Trainer.batch_size = {data.CLICK_BATCH}",
        ],
    }
    with tempfile.TemporaryDirectory() as store, minio.running(Path(store)) as port:
        for name, lines in models.items():
            disk, bucket = speed(lines, None), speed(lines, port)
            show(
                name, bucket | {"over_disk": bucket["steps_per_second"] / disk["steps_per_second"]}
            )
        for name, command in (("one process", []), ("cluster", CLUSTER)):
            with new_shell(port) as (shell, requests):
                (shell.folder / "a.csv").write_text("x,y\n" + "1,0\n2,1\n" * 100)
                flags = ["--gin_file=tabular.gin", "--gin.TRAIN_DATA=a.csv"]
                job = shell.start(*command, *flags, "--gin.Trainer.follow_secs=1")
                job.wait_for_text("Trained all the data")
                harness.wait_until(lambda: shell.beat("worker-0")["state"] == "idle")
                time.sleep(IDLE_SECS / 2)
                show(f"idle, {name}", hourly(requests, IDLE_SECS))


def events(count: int, seed: int = 0) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    ids = {name: random.zipf(1.2, count) % 50_000 for name in ("user_id", "item_id", "shop_id")}
    return {**ids, "price": random.random(count).round(2), "clicked": ids["item_id"] % 2}


def table_flags(broker: kafka.Broker | None) -> list[str]:
    flags = ["--gin.Trainer.model=@WideAndDeep()", "--gin.Trainer.batch_size=512"]
    source = "KafkaSource" if broker else "TableSource"
    where = {"servers": broker.address, "topic": kafka.TOPIC} if broker else {"files": "a.parquet"}
    flags += [
        f"--gin.{source}.{k}={v}" for k, v in {**where, "label": "clicked", "keys": True}.items()
    ]
    return ["--gin_file=/dev/null", f"--gin.Trainer.train_data=@{source}()", *flags]


def latency() -> None:
    broker, secs = kafka.Broker(), []
    broker.send(pa.table(events(5000)).to_pylist())
    with new_shell() as (shell, _):
        shell.start(
            *table_flags(broker), "--gin.Trainer.follow_secs=0.5", "--gin.Trainer.update_secs=1"
        )
        server = Server(shell)
        server.wait_for_step(step := 10)
        for seed in range(1, 21):
            time.sleep(1 + seed % 7 / 10)
            began, step = time.monotonic(), step + 1
            broker.send(pa.table(events(1, seed)).to_pylist())
            server.wait_for_step(step)
            secs.append(time.monotonic() - began)
    show("message to reply", {"median": statistics.median(secs), "longest": max(secs)})


def backlog() -> None:
    """Whole commands. The broker keeps 5 MB of a partition, so the messages are compressed."""
    table, broker = pa.table(events(600_000)), kafka.Broker()
    broker.send(table.to_pylist(), producer=broker.producer(**{"compression.type": "zstd"}))
    secs: dict[str, list[float]] = {"parquet": [], "kafka": []}
    for name in [*secs] * 2:
        with tempfile.TemporaryDirectory() as folder:
            pyarrow.parquet.write_table(table, f"{folder}/a.parquet")
            flags = table_flags(broker if name == "kafka" else None)
            flags = [flag.replace("=a.parquet", f"={folder}/a.parquet") for flag in flags]
            command, run = [sys.executable, "-m", "trainer", *flags], Path(folder, "run")
            began = time.monotonic()
            environ = os.environ | {"TRAINER_CACHE_DIR": f"{run}-cache"}
            subprocess.run(
                [*command, f"--train_dir={run}"], env=environ, capture_output=True, check=True
            )
            secs[name].append(time.monotonic() - began)
            assert json.loads((run / "result.json").read_text())["examples"] == len(table)
    parquet, topic = map(statistics.median, secs.values())
    show("backlog", {"parquet_seconds": parquet, "kafka_seconds": topic, "speed": parquet / topic})


def joining() -> None:
    """From a new process's start, with TensorFlow's import, to its first step in a busy job."""
    secs = []
    with new_shell() as (shell, _):
        *workers, ps = shell.addresses(5)
        flags = [*jobs.flags(epochs=10**6, Rows__secs=0.001), f"--train_dir={shell.train_dir}"]
        for own in harness.cluster_flags(workers[:1], [ps]).values():
            shell.start(*own, *flags)
        shell.wait_for_step(5)
        for task in (f"worker-{index}" for index in (1, 2, 3)):
            command = [sys.executable, "-m", "trainer", *harness.cluster_flags(workers, [ps])[task]]
            began = time.monotonic()
            with subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL) as worker:
                harness.wait_until(lambda task=task: shell.beat(task).get("trained"))
                secs.append(time.monotonic() - began)
                worker.send_signal(signal.SIGTERM)
    show("seconds to join", {"median": statistics.median(secs), "longest": max(secs)})


def main() -> None:
    parts = {"s3": s3, "kafka": latency, "backlog": backlog, "joining": joining}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
