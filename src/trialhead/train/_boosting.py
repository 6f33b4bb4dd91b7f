"""What XGBoost and LightGBM share: how their rounds are reported, and the arguments that are refused."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead._model.checks import check_count
from trialhead._worker import session
from trialhead.train._frameworks import MetricNames, metric_names
from trialhead.train.reporting import report

Postprocess = Callable[[dict[str, Any]], dict[str, Any]]


class RoundReporter:
    def __init__(
        self,
        metrics: MetricNames,
        filename: str,
        frequency: int,
        checkpoint_at_end: bool,
        results_postprocessing_fn: Postprocess | None,
    ) -> None:
        super().__init__()
        if not isinstance(filename, str) or not filename or os.path.basename(filename) != filename:
            raise ValueError(f"filename is {filename!r}. Give the name of a file, without a folder.")
        self._names, self._filename = metric_names(metrics), filename
        self._frequency = check_count("frequency", frequency, least=0)
        self._at_end, self._postprocess = checkpoint_at_end, results_postprocessing_fn

    def _is_due(self, rounds: int) -> bool:
        return self._frequency > 0 and rounds % self._frequency == 0

    def _report_round(
        self, scores: dict[str, Any], save: Callable[[str], object], is_due: bool = True
    ) -> None:
        if missing := [name for name in self._names.values() if name not in scores]:
            raise KeyError(f"metrics names {missing}, but this round's metrics are {list(scores)}.")
        chosen = {ours: scores[theirs] for ours, theirs in self._names.items()} or dict(scores)
        metrics = self._postprocess(chosen) if self._postprocess else chosen
        active = session.current()

        def save_in(folder: str) -> None:
            save(os.path.join(folder, self._filename))

        if not is_due or (active and active.launch.ranks.world_rank):  # All ranks hold the same model.
            self._report(metrics, None, save_in if self._at_end else None)
            return
        with tempfile.TemporaryDirectory() as folder:
            save_in(folder)
            self._report(metrics, Checkpoint.from_directory(folder), None)

    def _report(
        self, metrics: dict[str, Any], checkpoint: Checkpoint | None, if_last: Callable[[str], object] | None
    ) -> None:
        report(metrics, checkpoint)


@contextlib.contextmanager
def model_file(checkpoint: Checkpoint, filename: str) -> Iterator[str]:
    if checkpoint is None:
        raise ValueError("There is no checkpoint to load: the run has not saved a model yet.")
    with checkpoint.as_directory() as folder:
        if not os.path.isfile(path := os.path.join(folder, filename)):
            raise FileNotFoundError(
                f"{checkpoint.path} holds {sorted(os.listdir(folder))}, not {filename!r}. Give get_model "
                "the filename that the callback was given."
            )
        yield path


def refuse_legacy_arguments(library: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise DeprecationWarning(
            f"Train V2 has no {' or '.join(given)}. Give a train_loop_per_worker that calls {library}.train "
            "on train.get_dataset_shard(name).materialize().to_pandas(), with a RayTrainReportCallback."
        )
