"""The `trialhead` command. Each subcommand has a file, and imports what it needs only when it runs."""

from __future__ import annotations

from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    from trialhead._cli.app import run

    raise SystemExit(run(arguments))
