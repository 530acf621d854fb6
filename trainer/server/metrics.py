"""The server's metrics, for Prometheus."""

import functools
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from trainer.server.service import Service

_PREFIX = "trainer_serve_"
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = prometheus_client.CollectorRegistry()
        seconds = prometheus_client.Histogram(
            f"{_PREFIX}request_seconds",
            "Requests and their times, by method and by HTTP status.",
            ["method", "status"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._seconds = functools.cache(seconds.labels)
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, method: str, secs: float, status: int = 200) -> None:
        self._seconds(method, int(status)).observe(secs)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, follower = self._service, self._service.follower
        batchers, served = (service.predicting, service.recommending), service.served
        gauges: list[tuple[str, str, float | None]] = [
            ("stale", "1 while something newer cannot be read.", int(bool(follower.problem))),
            ("queued_rows", "Rows that await an answer.", sum(b.queued_rows for b in batchers)),
        ]
        if served:
            gauges.append(("step", "The step that replies come from.", served.model.step))
            gauges.append(("version", "The number of the export.", served.model.version))
        if served and (recommender := served.recommender):
            recall = recommender.recall
            gauges.append(("items", "The items that may be recommended.", recommender.count))
            gauges.append(("recommend_recall", "The share of the exact top 20 found.", recall))
        counters = [
            ("updates", "Updates applied.", follower.updates),
            ("loads", "Whole exports loaded.", follower.loads),
            ("damaged", "Exports and updates that could not be read.", follower.failures),
            ("batches", "Batches computed.", sum(batcher.batches for batcher in batchers)),
        ]
        for family, entries in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            yield from (family(_PREFIX + n, text, v) for n, text, v in entries if v is not None)
