"""Exports a run's metrics through Ray, for Prometheus and Grafana."""

import math
import re
import sys
import threading
from typing import Self
from urllib.parse import quote

from rayrl.records import Metrics

_REFRESH_SECONDS = 2

# Users choose these parts of a name, so they become the label `name`.
_NAMED = re.compile(r"(?P<family>reward/by_\w+|eval/by_function)/(?P<name>.+)|eval/(?P<set>.+)/(?P<metric>[^/]+)")


def gauge_of(metric: str) -> tuple[str, dict[str, str]]:
    """The gauge that carries a metric, and its labels besides `run`. Ray puts `ray_` before the name."""
    labels = {}
    metric = re.sub(r"^eval/(.+)/by_function/", r"eval/by_function/\1/", metric)
    if match := _NAMED.fullmatch(metric):
        metric = match["family"] or f"eval/by_set/{match['metric']}"
        labels = {"name": _label(match["name"] or match["set"])}
    return "rayrl_" + re.sub(r"[^A-Za-z0-9]", "_", metric.replace("@", "_at_")), labels


class RayGauges:
    """Ray drops a gauge soon after it was last set, and a step may take minutes, so a thread keeps setting them."""

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._latest: Metrics = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_setting, name="rayrl-gauges", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._thread.join()

    def export(self, step: int, metrics: Metrics) -> None:
        self._latest = {**self._latest, "step": step, **metrics}  # a new dict, as the thread may be reading the old

    def _keep_setting(self) -> None:
        gauges = {}
        while not self._closed.wait(_REFRESH_SECONDS):
            if not self._latest or "ray" not in sys.modules:
                continue
            import ray.util.metrics

            for metric, value in self._latest.items():
                if ray.is_initialized() and math.isfinite(value):
                    name, labels = gauge_of(metric)
                    if name not in gauges:
                        gauges[name] = ray.util.metrics.Gauge(name, "A metric of a rayrl run", ("run", *labels))
                    gauges[name].set(float(value), {"run": _label(self._run_name), **labels})


def _label(text: str) -> str:
    return quote(text, safe=" /:@+=,", errors="replace")  # Ray takes only ASCII
