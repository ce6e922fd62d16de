"""A deployment's metrics, read twice."""

import time
from dataclasses import dataclass
from http.client import HTTPException
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

from engine.core.errors import HeadraceError

_Page = dict[tuple[str, frozenset[tuple[str, str]]], float]


@dataclass(frozen=True, slots=True)
class Readings:
    before: _Page
    after: _Page
    window_s: float

    def values_of(self, label: str, metric: str) -> list[str]:
        return sorted({dict(labels)[label] for name, labels in self.after if name == metric})

    def level(self, metric: str, **labels: str) -> float:
        return sum(
            value for key, value in self.after.items() if key[0] == metric and key[1] >= labels.items()
        )

    def growth(self, metric: str, **labels: str) -> float:
        return sum(
            value - self.before.get(key, 0)
            for key, value in self.after.items()
            if key[0] == metric and key[1] >= labels.items()
        )


def watch(url: str, window_s: float, key: str | None) -> Readings:
    before, began_s = read_metrics(url, key), time.monotonic()
    time.sleep(window_s)
    return Readings(before, read_metrics(url, key), time.monotonic() - began_s)


def read_metrics(url: str, key: str | None) -> _Page:
    url = url.rstrip("/").removesuffix("/v1").removesuffix("/metrics") + "/metrics"
    try:
        request = Request(url)
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urlopen(request, timeout=30) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    except (OSError, ValueError, HTTPException) as error:
        raise HeadraceError(f"Cannot read {url}: {error}") from error
    page = {
        (sample.name.removeprefix("headrace_"), frozenset(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("headrace_")
    }
    if not page:
        raise HeadraceError(f"{url} has no Headrace metrics.")
    return page
