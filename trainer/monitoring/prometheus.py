"""Serves a run's overview as Prometheus metrics. Each scrape reads the run's directory."""

from collections.abc import Iterator, Mapping

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trainer.errors import ConfigError
from trainer.monitoring.overview import STATES, Overview
from trainer.run.directory import RunDir

_GAUGES = {
    "step": "The step that training has reached. A fault may take it back.",
    "saved_step": "The step of the newest checkpoint or delta.",
    "examples": "The rows trained up to that step.",
    "examples_per_second": "The speed of the last few seconds.",
    "loss": "The latest training loss.",
    "unsaved_seconds": "The age of the newest saved state, if training has gone on from it.",
    "goodput": "The share of the job's time that went into steps that were kept.",
    "data_lag_seconds": "The time since the job last had trained all the data that it knew of.",
    "data_lag_rows": "The untrained rows of the current part, and the messages waiting in a topic.",
    "data_lag_parts": "The parts that wait for their turn.",
    "parts_rejected": "The parts that the gate has set aside.",
    "export_held": "1 if the gate has held the latest export.",
}
_COUNTERS = {
    "restarts": "Restarts of all the tasks.",
    "steps_redone": "Steps that faults have undone.",
}


def serve(run_dir: RunDir, port: int) -> None:
    """Answers on every interface, from a thread, for as long as this process lives."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(_RunCollector(run_dir))
    try:
        prometheus_client.start_http_server(port, registry=registry)
    except OSError as error:
        raise ConfigError(
            f"--metrics_port={port} cannot be used: {error.strerror}. Give each process on a host "
            "a free port of its own."
        ) from None


class _RunCollector(Collector):
    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir

    def collect(self) -> Iterator[Metric]:
        overview = Overview.of(self._run_dir)
        for name, value in overview.numbers().items():
            if name in _COUNTERS:
                yield CounterMetricFamily(f"trainer_{name}", _COUNTERS[name], value)
            elif value is not None:
                yield GaugeMetricFamily(f"trainer_{name}", _GAUGES[name], value)
        states = {state: state == overview.state for state in STATES}
        yield _labelled("state", "1 for the state that the job is in.", "state", states)
        tasks = {beat.task: beat.task in overview.alive for beat in overview.tasks}
        yield _labelled("task_up", "1 if a task's heartbeat goes on.", "task", tasks)
        tables = overview.progress.tables if overview.progress else {}
        rows = {name: counts["rows"] for name, counts in tables.items()}
        yield _labelled("table_rows", "The rows of a keyed table.", "table", rows)


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"trainer_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
