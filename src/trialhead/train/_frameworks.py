"""What the integrations with other libraries have in common."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence

from trialhead._model.errors import MissingExtraError

MetricNames = str | Sequence[str] | Mapping[str, str] | None


def require(feature: str, package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise MissingExtraError(feature, package)


def metric_names(metrics: MetricNames) -> dict[str, str]:
    """The library's name for each name to report. Empty means all of them."""
    if isinstance(metrics, Mapping):
        return dict(metrics)
    names = [metrics] if isinstance(metrics, str) else metrics or []
    if not isinstance(names, (list, tuple)):
        raise TypeError(f"metrics is {metrics!r}. Give a name, a list of names, or a dict that renames them.")
    return {name: name for name in names}
