"""Errors give the cause, the numbers and the fix. Their facts are fields, and survive pickling."""

from __future__ import annotations

from trialhead._model.units import format_amount


class TrialheadError(Exception):
    """The base of every error that is trialhead's own."""


class TuneError(TrialheadError):
    """A sweep could not start, or could not go on."""


class MissingExtraError(TrialheadError, ImportError):
    """An optional package is needed, and is not installed.

    Args:
        feature: What needs it.
        package: What to install.
        extra: The extra of trialhead's that includes it, if any does.
    """

    def __init__(self, feature: str, package: str, extra: str | None = None) -> None:
        super().__init__(feature, package, extra)
        self.feature, self.package, self.extra = feature, package, extra

    def __str__(self) -> str:
        through = f" (trialhead's `{self.extra}` extra includes it)" if self.extra else ""
        return f"{self.feature} needs {self.package}. Run `pip install {self.package}`{through}."


class InfeasibleRequestError(TrialheadError, ValueError):
    """No amount of waiting would make a request fit.

    Args:
        resource: The resource that falls short.
        asked: How much of it was asked for.
        present: How much of it there is.
        where: What has that much, such as the largest node.
        advice: What to change.
    """

    def __init__(self, resource: str, asked: float, present: float, where: str, advice: str) -> None:
        super().__init__(resource, asked, present, where, advice)
        self.resource, self.asked, self.present = resource, asked, present
        self.where, self.advice = where, advice

    def __str__(self) -> str:
        return (
            f"This job can never start: it asks for {format_amount(self.resource, self.asked)}, and "
            f"{self.where} has {format_amount(self.resource, self.present)}. {self.advice}"
        )


class WorkerStartError(TrialheadError, RuntimeError):
    """Workers fail before they reach the user's code, so a retry would not help.

    Args:
        times: How often they failed in this way.
        detail: The failure.
    """

    def __init__(self, times: int, detail: str) -> None:
        super().__init__(times, detail)
        self.times, self.detail = times, detail

    def __str__(self) -> str:
        repeated = f" {self.times} times in the same way" if self.times > 1 else ""
        return f"A worker failed to start{repeated}, so the run ends.\n{self.detail}"


class NotARunError(TrialheadError, ValueError):
    """A path holds no run.

    Args:
        path: That path.
        nearby: The runs that were found near it.
    """

    def __init__(self, path: str, nearby: tuple[str, ...] = ()) -> None:
        super().__init__(path, nearby)
        self.path, self.nearby = path, nearby

    def __str__(self) -> str:
        text = f"{self.path} is not a trialhead run: it has no journal. Give the folder storage_path/name."
        return text + "".join(
            ["\nRuns nearby:", *(f"\n  {run}" for run in self.nearby)] if self.nearby else []
        )


class StorageNotSharedError(TrialheadError, RuntimeError):
    """A node doesn't see the files that the driver wrote.

    Args:
        uri: The run's folder.
        node: That node.
    """

    def __init__(self, uri: str, node: str) -> None:
        super().__init__(uri, node)
        self.uri, self.node = uri, node

    def __str__(self) -> str:
        return (
            f"A worker on {self.node} cannot see the driver's storage at {self.uri}. Storage must be shared "
            "by all nodes: mount the same folder on each, or use a storage_path such as s3://bucket/prefix."
        )


class NodeStorageError(TrialheadError, OSError):
    """The driver can use the run's storage, and this node can't.

    Args:
        node: The node that can't.
        kind: The kind of cause, as in `StorageError`.
        detail: The node's own error.
    """

    def __init__(self, node: str, kind: str, detail: str) -> None:
        super().__init__(node)
        self.node, self.kind, self.detail = node, kind, detail

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return type(self), (self.node, self.kind, self.detail)

    def __str__(self) -> str:
        return (
            f"Node {self.node} cannot use the run's storage. {self.detail} "
            "To give variables to every node, use trialhead.init(env_file=...)."
        )


class BlockedLinkError(TrialheadError, RuntimeError):
    def __init__(self, source: str, target: str, port: int, cause: str) -> None:
        super().__init__(source, target, port, cause)
        self.source, self.target, self.port, self.cause = source, target, port, cause

    def __str__(self) -> str:
        return (
            f"Node {self.source} cannot connect to node {self.target} on port {self.port} ({self.cause}). "
            "Ranks use ports that the system picks: let the firewall or network policy pass all TCP "
            "between these nodes."
        )


class PlacementTimeoutError(TrialheadError, RuntimeError):
    """A request that the cluster might have met was not met in time.

    Args:
        asked: The request, in words.
        timeout_s: How long it waited.
        state: What the cluster was doing by then.
        launching: The nodes that were still starting.
        failed: The nodes that had failed to start.
        command: What shows the cluster's state.
    """

    def __init__(
        self,
        asked: str,
        timeout_s: float,
        state: str,
        launching: str,
        failed: str,
        command: str = "ray status",
    ) -> None:
        super().__init__(asked, timeout_s, state, launching, failed, command)
        self.asked, self.timeout_s, self.state = asked, timeout_s, state
        self.launching, self.failed, self.command = launching, failed, command

    def __str__(self) -> str:
        return (
            f"The cluster did not provide {self.asked} within placement_timeout_s={self.timeout_s:g}: "
            f"{self.state}. See `{self.command}`. Ask for less, or raise placement_timeout_s in "
            "trialhead.init."
        )


class SlurmError(TrialheadError, RuntimeError):
    """Slurm refuses a request, can never meet it, or can't be reached.

    Args:
        cause: What went wrong.
        said: Slurm's own words, if it had any.
        advice: What to change.
    """

    def __init__(self, cause: str, said: str, advice: str = "") -> None:
        super().__init__(cause, said, advice)
        self.cause, self.said, self.advice = cause, said, advice

    def __str__(self) -> str:
        said = "; ".join(line.strip().rstrip(".") for line in self.said.splitlines() if line.strip())
        return f"{self.cause}{': ' * bool(said)}{said}. {self.advice}".rstrip()


class ClusterConnectionError(TrialheadError, ConnectionError):
    """No Ray cluster answers at the address.

    Args:
        address: That address.
        advice: What to check.
    """

    def __init__(self, address: str, advice: str) -> None:
        super().__init__(address)
        self.address, self.advice = address, advice

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.address, self.advice)

    def __str__(self) -> str:
        return f"Could not join a Ray cluster at {self.address}. {self.advice}"
