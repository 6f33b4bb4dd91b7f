"""Sends trials to MLflow: from the driver with a callback, or from inside with `setup_mlflow`."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trialhead._model.secrets import Secrets
from trialhead._model.values import flatten
from trialhead.air.integrations._mlflow_names import Names
from trialhead.air.integrations._tracker import (
    NoOpTracker,
    TrackerCallback,
    copy_without_secrets,
    current_launch,
    holds_secret,
    is_restart,
    warn_of_failed_start,
)
from trialhead.train._frameworks import require

if TYPE_CHECKING:
    from trialhead.tune.experiment.trial import Trial

__all__ = ["MLflowLoggerCallback", "setup_mlflow"]

_TRIAL_TAG = "trialhead_trial"
_MAX_PARAM_CHARS = 6000
_PATIENCE_S = 120.0


@dataclass
class _Run:
    """A trial's run in MLflow, and what that still lacks."""

    name: str
    key: str
    experiment: str
    may_exist: bool
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    unsent: deque[tuple[str, float, int, int]] = field(default_factory=deque)
    refused: list[Any] = field(default_factory=list)  # Sent once more when the trial ends.
    id: str | None = None


class MLflowLoggerCallback(TrackerCallback):
    """Makes one MLflow run for each trial, with its config and every number that it reports.

    MLflow is called from one background thread, so that trials don't wait for it. A trial that is retried,
    resumed or restored goes on in the same MLflow run. An error of MLflow's is a warning, and the sweep goes
    on. The config's secrets are hidden.

    Args:
        tracking_uri: Where MLflow keeps its runs. The default is MLflow's own.
        registry_uri: MLflow's model registry.
        experiment_name: Made if need be. The default is `MLFLOW_EXPERIMENT_NAME` or `MLFLOW_EXPERIMENT_ID`,
            and else the name of the run.
        tags: Set on every MLflow run.
        tracking_token: Never stored with the run. After a restore, set `MLFLOW_TRACKING_TOKEN`.
        save_artifact: Upload each trial's folder when it ends.
        log_params_on_trial_end: Log the last config and not the first, for schedulers that change it.
    """

    _tracker = "MLflow"

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        tracking_token: str | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        require("MLflowLoggerCallback", "mlflow")
        self.tracking_uri, self.registry_uri = tracking_uri, registry_uri
        self.experiment_name, self.tags = experiment_name, dict(tags or {})
        self.save_artifact, self.log_params_on_trial_end = save_artifact, log_params_on_trial_end
        self._token = tracking_token

    def _per_fit_state(self) -> dict[str, Any]:
        own: dict[str, Any] = {"_client": None, "_experiment_id": None, "_runs": {}, "_names": None}
        return super()._per_fit_state() | own

    def setup(self, *args: Any, **kwargs: Any) -> None:
        import mlflow

        super().setup()
        self._client: Any
        self._experiment_id: str | None
        self._runs: dict[str, _Run]  # Of the trials that have started and not ended.
        self._are_files = _keeps_files(self.tracking_uri or mlflow.get_tracking_uri())
        self.set_state({"metrics": {}, "params": {}})
        _use_token(self._token, self._secrets)

    def get_state(self) -> dict[str, Any] | None:
        """The names that differ from their keys, so that a restore gives a key the name that it had."""
        names = getattr(self, "_names", None) or {}
        changed = {kind: {k: v for k, v in it.given.items() if k != v} for kind, it in names.items()}
        return changed if any(changed.values()) else None

    def set_state(self, state: dict[str, Any]) -> None:
        self._names = {kind: Names(self._are_files, state.get(kind)) for kind in ("metrics", "params")}

    def log_trial_start(self, trial: Trial) -> None:
        params = _texts(trial.config, self._secrets, self._names["params"])  # And its secrets are learnt.
        if trial.trial_id in self._runs:
            return
        created = trial._run.state.created
        key = f"{created.run_id if created else ''}/{trial.trial_id}"
        name = self._secrets.redact(str(trial))
        tags = _texts(self.tags, self._secrets, Names(self._are_files))
        tags |= {"trial_name": name, _TRIAL_TAG: key}
        run = self._runs[trial.trial_id] = _Run(name, key, trial._run.name, is_restart(trial), tags)
        run.params = {} if self.log_params_on_trial_end else params
        self._in_background("start the run", trial, self._start, run)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        steps = (result.get("timesteps_total"), result.get("training_iteration"))
        step = next((int(it) for it in steps if isinstance(it, int | float) and 0 < it < 2**63), 0)
        reported = flatten(self._secrets.redact_values({k: v for k, v in result.items() if k != "config"}))
        numbers = {
            self._secrets.redact(str(key)): float(value)
            for key, value in reported.items()
            if isinstance(value, int | float) and not str(key).startswith("config/")
        }
        now, run = int(time.time() * 1000), self._runs[trial.trial_id]
        named = zip(self._names["metrics"].of(numbers), numbers.values(), strict=True)
        run.unsent.extend((name, value, now, step) for name, value in named)
        self._in_background("log a result", trial, self._send, run)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        with self._guarded("end the run", trial):
            self.log_trial_start(trial)  # It may never have started, or have been paused before a restore.
            run = self._runs.pop(trial.trial_id)
            last = self.log_params_on_trial_end
            params = _texts(trial.config, self._secrets, self._names["params"]) if last else {}
            self._in_background("log the rest", trial, self._catch_up, run, params)
            if self.save_artifact:
                self._in_background(
                    "upload the files", trial, self._upload, run, trial.local_path, is_upload=True
                )
            self._in_background("end the run", trial, self._end, run, "FAILED" if failed else "FINISHED")

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        while self._calls and self._runs:
            run = self._runs.popitem()[1]
            self._in_background("log the rest", run.name, self._catch_up, run, {})
            self._in_background("end the run", run.name, self._end, run, "KILLED")
        self._finish(f"none succeeded for {_PATIENCE_S:g} s after the sweep ended.", patience=_PATIENCE_S)

    def _start(self, run: _Run) -> None:
        from mlflow import MlflowClient

        self._client = self._client or MlflowClient(self.tracking_uri, self.registry_uri)
        if self._experiment_id is None:
            self._experiment_id = _experiment(self._client, None, self.experiment_name, run.experiment)
        may_exist, run.may_exist = run.may_exist, True  # A call that fails may still have made it.
        query = f"tags.{_TRIAL_TAG} = '{run.key}'"
        if may_exist and (earlier := self._client.search_runs([self._experiment_id], query)):
            made = earlier[0]
            self._client.update_run(made.info.run_id, status="RUNNING")
        else:
            made = self._client.create_run(self._experiment_id, tags=run.tags, run_name=run.name)
        run.id = made.info.run_id
        if made.data.params:  # MLflow refuses a second value, as after PBT's changes.
            run.params = {}
        self._send_params(run)

    def _send_params(self, run: _Run) -> None:
        if run.params:
            _log_params(self._client, run.id, run.params)
            run.params = {}

    def _send(self, run: _Run) -> bool:
        """Sends all unsent metrics in one call, so that a slow server catches up."""
        from mlflow.entities import Metric

        if run.id is None or not run.unsent:
            return False
        metrics = [Metric(*run.unsent.popleft()) for _ in range(len(run.unsent))]
        try:
            self._client.log_batch(run.id, metrics=metrics)
        except Exception:
            run.refused += metrics
            raise
        return True

    def _catch_up(self, run: _Run, params: dict[str, str]) -> bool:
        """Sends again whatever failed earlier: the run itself, its metrics and its params."""
        run.params |= params
        lacks = bool(run.id is None or run.params or run.unsent or run.refused)
        if run.id is None:
            self._start(run)
        self._send(run)
        if run.refused:
            self._client.log_batch(run.id, metrics=run.refused)
        self._send_params(run)
        return lacks

    def _upload(self, run: _Run, folder: str) -> bool:
        if run.id is None:
            return False
        for parent, _, names in os.walk(folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # Retention may delete a checkpoint meanwhile.
                    self._upload_file(run, os.path.join(parent, name), folder)
        return True

    def _upload_file(self, run: _Run, path: str, folder: str) -> None:
        relative = os.path.relpath(path, folder)
        target, name = os.path.split(relative)
        if not holds_secret(path, self._secrets):
            self._client.log_artifact(run.id, path, target or None)
            return
        with tempfile.TemporaryDirectory() as scratch:
            if copy_without_secrets(path, os.path.join(scratch, name), self._secrets):
                self._client.log_artifact(run.id, os.path.join(scratch, name), target or None)
            else:
                self._warn_of_withheld(name)

    def _end(self, run: _Run, status: str) -> bool:
        if run.id is not None:
            self._client.set_terminated(run.id, status)
        return run.id is not None


def setup_mlflow(
    config: Mapping[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    experiment_id: str | None = None,
    experiment_name: str | None = None,
    tracking_token: str | None = None,
    artifact_location: str | None = None,
    run_name: str | None = None,
    create_experiment_if_not_exists: bool = False,
    tags: Mapping[str, Any] | None = None,
    rank_zero_only: bool = True,
) -> Any:
    """Starts an MLflow run inside a trial or training loop, and returns the `mlflow` module.

    If MLflow fails to start the run, it warns, and returns an object that takes every call and logs nothing.

    Args:
        config: Logged as params, with its secrets hidden.
        tracking_uri: Where MLflow keeps its runs: an absolute path or a server.
        registry_uri: MLflow's model registry.
        experiment_id: An experiment that exists. It wins over `experiment_name`.
        experiment_name: By default MLflow's variables decide, or else the run's name is used.
        tracking_token: Sets `MLFLOW_TRACKING_TOKEN`.
        artifact_location: Where a new experiment keeps its artifacts.
        run_name: The MLflow run's name. The default is the trial's.
        create_experiment_if_not_exists: Makes a missing `experiment_name`, rather than raising.
        tags: Set on the MLflow run.
        rank_zero_only: The other ranks get the object that logs nothing.
    """
    require("setup_mlflow", "mlflow")
    launch = current_launch()
    if rank_zero_only and launch and launch.ranks.world_rank != 0:
        return NoOpTracker()
    import mlflow

    secrets = Secrets()
    _use_token(tracking_token, secrets)
    with contextlib.suppress(Exception):  # A reused worker may have the last trial's still open.
        mlflow.end_run()
    if tracking_uri:
        mlflow.set_tracking_uri(tracking_uri)
    if registry_uri:
        mlflow.set_registry_uri(registry_uri)
    are_files = _keeps_files(mlflow.get_tracking_uri())
    params, tags = (_texts(it or {}, secrets, Names(are_files)) for it in (config, tags))
    name = secrets.redact(run_name or (launch.job_name if launch else ""))
    try:
        client = mlflow.MlflowClient()
        default, create = launch.run_name if launch else "Default", create_experiment_if_not_exists
        experiment_id = _experiment(
            client, experiment_id, experiment_name, default, create, artifact_location
        )
        mlflow.set_experiment(experiment_id=experiment_id)
        _log_params(client, mlflow.start_run(run_name=name or None, tags=tags).info.run_id, params)
    except _NoSuchExperimentError:
        raise
    except Exception as error:
        return warn_of_failed_start("MLflow", error, secrets)
    return mlflow


class _NoSuchExperimentError(ValueError):
    pass


def _experiment(
    client: Any,
    given_id: str | None,
    name: str | None,
    default: str,
    create: bool = True,
    artifact_location: str | None = None,
) -> str:
    from mlflow.exceptions import MlflowException

    if not given_id and not name:
        given_id, name = os.environ.get("MLFLOW_EXPERIMENT_ID"), os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if given_id:
        return str(client.get_experiment(given_id).experiment_id)
    found = client.get_experiment_by_name(name or default)
    if found is None and name and not create:
        raise _NoSuchExperimentError(
            f"MLflow has no experiment named {name!r}. Pass create_experiment_if_not_exists=True."
        )
    if found is None:
        try:
            return str(client.create_experiment(name or default, artifact_location))
        except MlflowException:  # Another trial may have made it in between.
            if (found := client.get_experiment_by_name(name or default)) is None:
                raise
    return str(found.experiment_id)


def _texts(values: Mapping[Any, Any], secrets: Secrets, names: Names) -> dict[str, str]:
    """Params or tags as MLflow takes them, without secrets."""
    texts = {
        secrets.redact(str(key)): secrets.redact(str(value))[:_MAX_PARAM_CHARS]
        for key, value in flatten(secrets.hide(dict(values))).items()
    }
    storable = (text.replace("\0", "\\0").encode(errors="replace").decode() for text in texts.values())
    return dict(zip(names.of(texts), storable, strict=True))


def _log_params(client: Any, run_id: str | None, params: dict[str, str]) -> None:
    from mlflow.entities import Param

    client.log_batch(run_id, params=[Param(name, value) for name, value in params.items()])


def _keeps_files(uri: object) -> bool:
    return str(uri).startswith("file:") or (":" not in str(uri) and str(uri) != "databricks")


def _use_token(token: str | None, secrets: Secrets) -> None:
    if token:
        os.environ["MLFLOW_TRACKING_TOKEN"] = token  # MLflow reads it nowhere else.
    secrets.hide(
        {name: os.environ.get(name) for name in ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD")}
    )
