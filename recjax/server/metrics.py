"""What `GET /metrics` tells Prometheus."""

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from recjax.server.versions import Versions

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """Counts requests and batches, and reads the rest when it is asked."""

    def __init__(self, versions: Versions, num_queued: Callable[[], int]) -> None:
        self._versions, self._num_queued = versions, num_queued
        self._registry = registry = prometheus.CollectorRegistry()
        self._seconds = prometheus.Histogram(
            "recjax_request_seconds",
            "Requests for scores, from their headers to their answer.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._by_labels: dict[tuple[str, int], prometheus.Histogram] = {}
        self.batch_rows = prometheus.Histogram(
            "recjax_batch_rows",
            "The rows that were scored together.",
            buckets=[4**power for power in range(7)],
            registry=registry,
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)  # type: ignore[arg-type]

    def observe(self, route: str, status: int, seconds: float) -> None:
        if (route, status) not in self._by_labels:
            self._by_labels[route, status] = self._seconds.labels(route, status)
        self._by_labels[route, status].observe(seconds)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        versions = self._versions
        yield GaugeMetricFamily("recjax_queue_requests", "Those under way.", self._num_queued())
        loads = CounterMetricFamily(
            "recjax_loads", "Attempts to load a version.", labels=["result"]
        )
        loads.add_metric(["served"], versions.num_published)
        loads.add_metric(["refused"], versions.num_refused)
        yield loads
        if version := versions.current:
            served = GaugeMetricFamily("recjax_version_info", "What is served.", labels=["version"])
            served.add_metric([version.export.path.name], 1)
            yield served
            lookups = CounterMetricFamily("recjax_lookups", "In the cache.", labels=["result"])
            for result in ("hits", "misses", "unknown"):
                lookups.add_metric([result], getattr(version.cache.stats, result))
            yield lookups
