"""`trialhead demo`: a real sweep on real data, in seconds."""

from __future__ import annotations

from typing import Annotated

import typer


def demo(
    storage: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where to store the run. Default: a temporary folder."),
    ] = None,
    trials: Annotated[int, typer.Option(min=1, help="How many configs to try.")] = 24,
    seed: Annotated[int | None, typer.Option(min=0, help="Try the same configs each time.")] = None,
) -> None:
    """Tune a small neural network on handwritten digits."""
    import shlex
    import tempfile

    from trialhead._storage import open_storage

    storage = storage or tempfile.mkdtemp(prefix="trialhead-demo-")
    open_storage(storage).probe()  # Before scikit-learn, which takes a while to import.
    print(
        "Tuning a neural network on 1,797 handwritten digits. ASHA stops the weak trials early.", flush=True
    )
    from trialhead._cli import digits
    from trialhead._present.text import format_pairs

    results = digits.sweep(storage, trials, seed)
    if results.num_terminated < trials:  # The closing summary has said why.
        raise typer.Exit(1)
    best = results.get_best_result()
    location = f"{storage.rstrip('/')}/{results.experiment_path.rpartition('/')[2]}"
    print(f"\nSee why each trial ended: trialhead status {shlex.quote(location)}")
    print(f"Best config, with {(best.metrics or {})['accuracy']:.1%} validation accuracy:")
    print(f"  {format_pairs(best.config or {})}")
