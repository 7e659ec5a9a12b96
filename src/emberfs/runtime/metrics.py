"""Prometheus's text format. Metrics are made when they are scraped, from plain numbers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from emberfs.runtime.tally import BOUNDS_SECONDS, Tally

_Key = TypeVar("_Key", bound=tuple[str, ...])

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = [*(f"{bound:f}".rstrip("0").rstrip(".") for bound in BOUNDS_SECONDS), "+Inf"]


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"emberfs_{name}", meaning, value)


def counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"emberfs_{name}", meaning, value)


def gauges(name: str, meaning: str, labels: Sequence[str], values: Mapping[_Key, float]) -> Metric:
    family = GaugeMetricFamily(f"emberfs_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def tally_metrics(
    kind: str, label: str, tallies: Mapping[str, Tally], alarming: Sequence[str]
) -> Iterator[Metric]:
    """The `alarming` errors are listed from 0, since Prometheus sees no rise in a new series."""
    prefix = f"emberfs_{kind}"
    seconds = HistogramMetricFamily(f"{prefix}_seconds", "Calls, by duration.", labels=[label])
    errors = CounterMetricFamily(f"{prefix}_errors", "Failed calls.", labels=[label, "code"])
    received = CounterMetricFamily(f"{prefix}_received_bytes", "Data taken in.", labels=[label])
    sent = CounterMetricFamily(f"{prefix}_sent_bytes", "Data given out.", labels=[label])
    for name, tally in tallies.items():
        if tally.calls or tally.moves_bytes:
            buckets = list(zip(_BOUNDS, accumulate(tally.buckets), strict=True))
            seconds.add_metric([name], buckets, tally.seconds)
        for code in sorted({*alarming, *tally.errors}):
            errors.add_metric([name, code], tally.errors[code])
        if tally.moves_bytes:
            received.add_metric([name], tally.received_bytes)
            sent.add_metric([name], tally.sent_bytes)
    return (family for family in (seconds, errors, received, sent) if family.samples)


class _Scrape(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return [*self._metrics, *PROCESS_COLLECTOR.collect()]


def render(metrics: Iterable[Metric]) -> bytes:
    """With those of the process."""
    return generate_latest(_Scrape(metrics))
