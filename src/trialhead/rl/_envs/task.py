"""What scores an episode: a reward function, or environments with skyrl-gym's interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from trialhead._model.checks import check_count
from trialhead._model.errors import MissingExtraError
from trialhead.rl._rows import Row
from trialhead.rl.errors import RowError


class Task(NamedTuple):
    reward: Callable[[str, dict[str, Any]], Any] | None
    envs: dict[str | None, Callable[..., Any]]  # By `env_class`, or under None for every row.
    max_turns: int


def make_task(reward: Any, env: Any, env_config: Any, max_turns: int, rows: Sequence[Row]) -> Task:
    check_count("max_turns", max_turns)
    if reward is not None:
        if env is not None or env_config is not None or max_turns != 1:
            raise ValueError(
                "reward scores one reply, so it can't go with env, env_config or max_turns. Drop reward to "
                "use an environment."
            )
        _check_reward(reward)
        return Task(reward, {}, 1)
    if isinstance(env, str):
        return Task(None, {None: _registered(env, env_config)}, max_turns)
    if env is not None:
        if not callable(env):
            raise TypeError(f"env is {env!r}. Give a skyrl-gym id or a class: each episode makes its own.")
        return Task(None, {None: partial(env, env_config=env_config)}, max_turns)
    envs: dict[str | None, Callable[..., Any]] = {}
    for row in rows:
        name = row.columns.get("env_class")
        if not isinstance(name, str):
            raise RowError(row.where, "nothing scores it. Give reward=, env=, or the column 'env_class'.")
        if name not in envs:
            try:
                envs[name] = _registered(name, env_config)
            except ValueError as error:
                raise RowError(row.where, str(error)) from None
    return Task(None, envs, max_turns)


def _check_reward(reward: Any) -> None:
    if not callable(reward) or inspect.iscoroutinefunction(reward):
        raise TypeError(f"reward is {reward!r}. Give a plain function of (completion, row).")
    try:
        signature = inspect.signature(reward)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind("", {})
    except TypeError:
        raise TypeError(f"reward takes {signature}. It must take (completion, row).") from None


def _registered(name: str, config: Any) -> Callable[..., Any]:
    """Looked up in the driver, since the workers never run the user's `register` calls."""
    try:
        from omegaconf import OmegaConf
        from skyrl_gym.envs.registration import load_env_creator, registry
    except ImportError:
        raise MissingExtraError(f"The environment {name!r}", "skyrl-gym", "rl") from None
    if name not in registry:
        raise ValueError(
            f"skyrl-gym has no environment {name!r}. Use one of {sorted(registry)}, or skyrl_gym.register it."
        )
    spec = registry[name]
    creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(spec.entry_point)
    if config is None:
        config = spec.kwargs.get("env_config", {})
    if isinstance(config, Mapping):  # Its environments read their settings as attributes.
        config = OmegaConf.create(dict(config), flags={"allow_objects": True})
    return partial(creator, **{**spec.kwargs, "env_config": config})
