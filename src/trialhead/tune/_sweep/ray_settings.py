"""The space and the settings of a sweep that Ray wrote, from its pickles. That runs the user's own code."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from trialhead._history.ray_import.files import Folder
from trialhead._history.ray_import.pickles import Record, RecordReader
from trialhead._history.ray_import.tune import TUNER
from trialhead._model.errors import TuneError
from trialhead.tune import config
from trialhead.tune.search._space import entries, refill
from trialhead.tune.search.sample import Categorical, Float, Integer, grid_search

# Users' own plug-ins derive from these, which have no state that would differ from ours.
_BASES = {
    "Callback": "callback",
    "LoggerCallback": "logger",
    "Stopper": "stopper",
    "Searcher": "search",
    "TrialScheduler": "schedulers",
    "FIFOScheduler": "schedulers",
}
_CONFIGS = ("TuneConfig", "RunConfig", "CheckpointConfig", "FailureConfig", "SyncConfig")
_BUILT_IN = ("JsonLoggerCallback", "CSVLoggerCallback", "TBXLoggerCallback")
_PLACEHOLDERS = ("__ref_ph", "__fn_ph")  # What Ray stores for an object, and for a sample_from.
_State = dict[str, Any]


def _asha(state: _State) -> _State:
    rungs = state["_brackets"][0]._rungs
    return {"grace_period": min(at for at, _ in rungs), "brackets": len(state["_brackets"])}


def _hyperopt(state: _State) -> _State:
    given = getattr(state["algo"], "keywords", {})
    return {"n_initial_points": given.get("n_startup_jobs", 20), "gamma": given.get("gamma", 0.25)}


# Our module for each class, and the arguments that Ray doesn't keep under their own names.
_PLUG_INS: dict[str, tuple[str, Callable[[_State], _State]]] = {
    "AsyncHyperBandScheduler": ("schedulers", _asha),
    **dict.fromkeys(
        ("HyperBandScheduler", "HyperBandForBOHB"),
        ("schedulers", lambda it: {"max_t": it["_max_t_attr"], "reduction_factor": it["_eta"]}),
    ),
    **dict.fromkeys(("MedianStoppingRule", "PopulationBasedTraining", "PB2"), ("schedulers", lambda _: {})),
    "BasicVariantGenerator": ("search", lambda _: {"random_state": None}),
    **dict.fromkeys(("ConcurrencyLimiter", "Repeater"), ("search", lambda _: {})),
    "OptunaSearch": ("search.optuna", lambda _: {}),
    "HyperOptSearch": ("search.hyperopt", _hyperopt),
    **dict.fromkeys(
        ("MaximumIterationStopper", "ExperimentPlateauStopper", "TrialPlateauStopper", "NoopStopper"),
        ("stopper", lambda _: {}),
    ),
    "TimeoutStopper": ("stopper", lambda it: {"timeout": it["_budget"]}),
    "FunctionStopper": ("stopper", lambda it: {"function": it["_fn"]}),
}


class _NotRebuiltError(Exception):
    pass


class _TrustingReader(RecordReader):
    """Only Ray's own classes, and those that can't be imported, become records."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("ray.cloudpickle"):
            module = "cloudpickle.cloudpickle"
        elif module.startswith("ray.tune") and name in _BASES:
            module = f"trialhead.tune.{_BASES[name]}"
        if module.partition(".")[0] not in ("ray", "pyarrow"):
            with contextlib.suppress(ImportError, AttributeError):
                return super(RecordReader, self).find_class(module, name)
        return super().find_class(module, name)


def setting_of(folder: Folder, argument: str) -> Any:
    """`argument` is one of `Tuner.restore`: "param_space", "tune_config" or "run_config"."""
    files = [TUNER]
    if argument == "param_space":
        files = sorted(it for it in folder.top_files if it.startswith(("basic-variant-", "search_gen_state")))
    try:
        if not files or files[-1] not in folder.top_files:
            raise _NotRebuiltError("Ray did not store it")
        stored = _TrustingReader.read(folder.storage.read(files[-1]))
        if argument != "param_space":
            return _ours(stored[f"_{argument}"])
        spec = (
            stored["experiment"].spec if "experiment" in stored else stored["_iterators"][0].unresolved_spec
        )
        return _ours(spec["config"])
    except OSError:
        raise
    except _NotRebuiltError as error:
        problem = str(error)
    except Exception as error:
        problem = f"{files[-1]} does not load ({type(error).__name__}: {error})"
    raise TuneError(
        f"To go on with Ray's sweep in {folder.storage.uri}, its {argument} is needed, and {problem}. Pass "
        f"it again: Tuner.restore(path, trainable, {argument}=...)."
    )


def config_in(pickled: bytes) -> dict[str, Any] | None:
    """From a trial's params.pkl, which unlike the JSON has its tuples and objects."""
    with contextlib.suppress(Exception):
        return dict(_ours(_TrustingReader.read(pickled)))
    return None


def _ours(value: Any) -> Any:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] in _PLACEHOLDERS:
        raise _NotRebuiltError("it has an object or a sample_from, which Ray does not store")
    if type(value) in (dict, list, tuple):
        return refill(value, {key: _ours(item) for key, item in entries(value)})
    kind = value if isinstance(value, type) else type(value)
    if not issubclass(kind, Record):
        return value
    name = _name_of(value) if "named" in vars(kind) and kind.named.startswith("ray.") else ""
    if name in _CONFIGS:
        return _config(getattr(config, name), vars(value))
    if name in ("Float", "Integer", "Categorical"):
        return _domain(name, value)
    if name == "CombinedStopper":
        return _class("stopper", name)(*_ours(value._stoppers))
    if name not in _PLUG_INS:
        raise _NotRebuiltError(f"its {kind.named} can't be made again from what Ray stored")
    module, renamed = _PLUG_INS[name]
    state = {key.removeprefix("_"): item for key, item in vars(value).items()} | renamed(vars(value))
    wanted = inspect.signature(_class(module, name).__init__).parameters
    return _class(module, name)(**_ours({key: state[key] for key in wanted if key in state}))


def _name_of(value: Any) -> str:
    return value.named.rpartition(".")[2] if isinstance(value, Record) else ""


def _class(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"trialhead.tune.{module}"), name)


def _config(kind: Any, state: _State) -> Any:
    """Without where it was stored, how Ray showed it, and what Ray has deprecated."""
    left_out = ("name", "storage_path", "storage_filesystem", "local_dir", "chdir_to_trial_dir")
    given = {it.name: state[it.name] for it in dataclasses.fields(kind) if it.name in state}
    for key in (*left_out, *(it for it in ("verbose", "progress_reporter") if _name_of(given.get(it)))):
        given.pop(key, None)
    if given.get("callbacks"):
        given["callbacks"] = [it for it in given["callbacks"] if _name_of(it) not in _BUILT_IN]
    if not given.get("checkpoint_score_attribute"):
        given.pop("checkpoint_score_order", None)
    return kind(**_ours(given))


def _domain(name: str, domain: Any) -> Any:
    sampler, q = getattr(domain, "sampler", None), None
    if _name_of(sampler) == "Quantized":
        sampler, q = sampler.sampler, sampler.q  # type: ignore[union-attr]
    if sampler is not None and "named" not in vars(type(sampler)):
        raise _NotRebuiltError("it has a sampler of your own")
    spread = _name_of(sampler).lstrip("_")
    if name == "Categorical":
        return (grid_search if spread == "Grid" else Categorical)(_ours(domain.categories))
    if spread == "Normal":
        return Float(None, None, mean=sampler.mean, sd=sampler.sd, q=q)  # type: ignore[union-attr]
    kind = Integer if name == "Integer" else Float
    return kind(domain.lower, domain.upper, log=spread == "LogUniform", q=q)
