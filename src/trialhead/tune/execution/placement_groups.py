"""A trial's request for several bundles of resources."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from trialhead._model.checks import check_choice
from trialhead._model.resources import STRATEGIES, Request, Strategy, read_bundle, total

_ONE_CPU = Request(({"CPU": 1.0},))


class PlacementGroupFactory:
    """The resources of a trial that starts workers. All of its bundles are reserved together.

    Args:
        bundles: Dicts such as `{"CPU": 1}`. The trial runs in the first, and its workers in the others.
        strategy: How they lie on a cluster's nodes: "PACK", "SPREAD", "STRICT_PACK" or "STRICT_SPREAD".
    """

    def __init__(self, bundles: Sequence[Mapping[str, Any]], strategy: str = "PACK") -> None:
        if not isinstance(bundles, (list, tuple)) or not bundles:
            raise ValueError(f'bundles is {bundles!r}. Give a list of at least one, such as [{{"CPU": 1}}].')
        check_choice("strategy", strategy, STRATEGIES)
        read = tuple(read_bundle(bundle, "PlacementGroupFactory") for bundle in bundles)
        self._request = Request(read, cast(Strategy, strategy), spare=len(read) - 1)

    @classmethod
    def _from_request(cls, request: Request) -> PlacementGroupFactory:
        return cls(request.bundles, request.strategy)

    @property
    def bundles(self) -> list[dict[str, float]]:
        """A copy of the bundles."""
        return [dict(bundle) for bundle in self._request.bundles]

    @property
    def strategy(self) -> str:
        """How the bundles lie on a cluster's nodes."""
        return self._request.strategy

    @property
    def required_resources(self) -> dict[str, float]:
        """The sum of all bundles."""
        return total(self._request.bundles)

    @property
    def head_bundle_is_empty(self) -> bool:
        """Whether the trial's own bundle, the first, asks for nothing."""
        return not self._request.bundles[0]

    @property
    def head_cpus(self) -> float:
        """The CPUs of the first bundle."""
        return self._request.bundles[0].get("CPU", 0.0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and self._request == other._request

    def __hash__(self) -> int:
        return hash((self.strategy, *(frozenset(bundle.items()) for bundle in self._request.bundles)))

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self.bundles}, strategy={self.strategy!r})"


def request_from(resources: Any, setting: str = "tune.with_resources") -> Request:
    """Reads a user's resources. None or `{}` asks for 1 CPU. A dict that names only a GPU asks for no CPU."""
    if isinstance(resources, PlacementGroupFactory):
        return resources._request
    return _ONE_CPU if resources in (None, {}) else Request((read_bundle(resources, setting),))
