"""The Prometheus metrics. Each service has its own registry, so a host's is left alone."""

from collections.abc import Iterator, Mapping, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    InfoMetricFamily,
    Metric,
)

from .kept_folder import KeptFolder
from .served_probe import Answer
from .watched_probe import WatchedProbe

_STATUSES = (200, 401, 403, 408, 413, 422, 499, 500, 503)  # An alert needs a series from the start.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """Counters run on through a swap."""

    def __init__(self, probe: WatchedProbe, queue: Sized, kept: KeptFolder | None) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"tau_probe_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"tau_probe_{name}", about, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Requests to /score.", "status")
        self.seconds = histogram("request_seconds", "Time to answer a scored request.", _SECONDS)
        self.batch_size = histogram("batch_size", "Images scored together.", _BATCH_SIZES)
        self._images = counter("images", "Images scored.")
        self._flagged = counter("flagged", "Images flagged as unfamiliar.")
        self._abstained = counter("abstained", "Images whose label is not to be trusted.")
        self._by_class: dict[str, int] = {}
        self._probe, self._queue, self._kept = probe, queue, kept
        for status in _STATUSES:
            self.requests.labels(status)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, answer: Answer) -> None:
        self._images.inc()
        self._flagged.inc(bool(answer.row["is_ood"]))
        self._abstained.inc(answer.abstains)
        # A flagged image's label is only the nearest class, and would pass for a rise in it.
        if (label := answer.row["label"]) is not None and not answer.row["is_ood"]:
            self._by_class[label] = self._by_class.get(label, 0) + 1

    def collect(self) -> Iterator[Metric]:
        """The metrics that are read when scraped. Classes and drift are the current probe's."""
        served = self._probe.current
        yield InfoMetricFamily("tau_probe", "The probe.", {"fingerprint": served.fingerprint})
        yield CounterMetricFamily("tau_probe_swaps", "Swaps of the probe.", self._probe.swaps)
        counts = {name: self._by_class.get(name, 0) for name in served.probe.classes}
        yield _labelled(CounterMetricFamily, "class", "Images not flagged.", "label", counts)
        if served.drift.alarm is not None:
            about = "1 while the recent traffic has drifted."
            yield GaugeMetricFamily("tau_probe_drift", about, served.drift.alarm)
            streams = served.drift.stream_alarms()
            yield _labelled(GaugeMetricFamily, "stream_drift", about, "stream", streams)
        yield GaugeMetricFamily("tau_probe_queue", "Images waiting.", len(self._queue))
        about = "1 while the folder holds a probe that cannot be served."
        yield GaugeMetricFamily("tau_probe_reload_failed", about, bool(self._probe.problem))
        if self._kept is not None:
            about = "Images to keep, by what became of them."
            yield _labelled(CounterMetricFamily, "kept", about, "outcome", self._kept.outcomes)


def _labelled(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    about: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    family = kind(f"tau_probe_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
