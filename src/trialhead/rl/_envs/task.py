"""What the model acts on and is scored by: rewards and tools, or environments with skyrl-gym's interface."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from trialhead._model.capture import short_repr
from trialhead._model.checks import check_count, check_type
from trialhead._model.errors import MissingExtraError
from trialhead._model.secrecy import is_credential
from trialhead._model.secrets import Secrets
from trialhead._storage.redaction import known_secrets
from trialhead.rl._checks import is_finite_number
from trialhead.rl._envs.rewards import Scorer, make_scorers, name_of
from trialhead.rl._rows import Row
from trialhead.rl.errors import RowError
from trialhead.train._run.outline import outline_of

OnFailure = Literal["lowest", "skip"] | float

_TOOL_TURNS = 8
_SET_BY_US = ("messages", "conversation", "add_generation_prompt", "chat_template", "tokenize")


class Task(NamedTuple):
    scorers: tuple[Scorer, ...]
    envs: dict[str | None, partial[Any]]  # By `env_class`, or under None for every row.
    tools: dict[str, Callable[..., Any]]
    max_turns: int
    template_arguments: dict[str, Any]
    on_failure: OnFailure

    @property
    def arguments(self) -> dict[str, Any]:
        """The user's functions, by where they were given."""
        rewards = {"reward" + (f"[{it.name!r}]" if it.name else ""): it.function for it in self.scorers}
        envs = {"env" + (f"[{name!r}]" if name else ""): create for name, create in self.envs.items()}
        return rewards | envs | {f"tools[{name!r}]": tool for name, tool in self.tools.items()}

    def secrets(self) -> Secrets:
        """The credentials that the user's code was given or can reach, and so may quote."""
        secrets = Secrets()
        variables = {name: value for name, value in os.environ.items() if is_credential(name, value)}
        secrets.hide({**variables, "secrets": list(known_secrets()), "template": self.template_arguments})
        for create in self.envs.values():  # It is a config, so the wider rule for configs holds.
            outline_of({"env_config": create.keywords["env_config"]}, secrets)
        for function in self.arguments.values():
            secrets.learn_settings(function, depth=4)
            if inspect.isfunction(function):
                with contextlib.suppress(ValueError):  # It has a variable that is not yet set.
                    used = inspect.getclosurevars(function)
                    secrets.learn_settings({**used.globals, **used.nonlocals})
        return secrets


def make_task(
    rows: Sequence[Row],
    reward: Any = None,
    env: Any = None,
    env_config: Any = None,
    tools: Any = None,
    max_turns: int | None = None,
    template_arguments: Any = None,
    on_failure: Any = "lowest",
) -> Task:
    named_tools = {} if tools is None else _named_tools(tools)
    turns = (_TOOL_TURNS if named_tools else 1) if max_turns is None else check_count("max_turns", max_turns)
    if on_failure not in ("lowest", "skip") and (
        isinstance(on_failure, bool) or not is_finite_number(on_failure)
    ):
        raise ValueError(
            f"on_failure is {on_failure!r}. Give 'lowest', 'skip', or a failed episode's reward."
        )
    shared = (turns, _template_arguments(template_arguments, bool(named_tools), rows), on_failure)
    if named_tools:
        _check_tool_use(reward, turns, rows)
    if reward is None:
        return Task((), _envs(env, env_config, rows), {}, *shared)
    if env is not None or env_config is not None or (turns != 1 and not named_tools):
        raise ValueError(
            "reward can't go with env or env_config, nor with max_turns unless there are tools. Drop reward "
            "to use an environment."
        )
    columns = {name for row in rows for name in row.columns if isinstance(name, str)}
    return Task(make_scorers(reward, columns), {}, named_tools, *shared)


def _named_tools(tools: Any) -> dict[str, Callable[..., Any]]:
    check_type("tools", tools, (list, tuple), "a list of functions")
    named: dict[str, Callable[..., Any]] = {}
    for tool in tools:
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)) or not name_of(tool).isidentifier():
            raise TypeError(f"tools has {short_repr(tool)}. Give functions made with def, or methods.")
        if (name := name_of(tool)) in named:
            raise ValueError(f"tools has two functions named {name!r}. Rename one.")
        for parameter in inspect.signature(tool).parameters.values():
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if parameter.annotation is parameter.empty or not by_name:
                raise TypeError(
                    f"The tool {name} takes `{parameter}`. The model is told each argument's name and type, "
                    f"so write it as, say, `{parameter.name}: str`."
                )
        named[name] = tool
    return named


def _check_tool_use(reward: Any, turns: int, rows: Sequence[Row]) -> None:
    if reward is None:
        raise ValueError("tools needs reward to score its episodes. An environment runs its own tools.")
    if turns == 1:
        raise ValueError("max_turns is 1, so the model would never see a tool's result. Give at least 2.")
    for row in rows:
        if isinstance(row.prompt, str):
            raise RowError(
                row.where,
                "the prompt is text, and only a chat template can show tools. Give messages, such as "
                "[{'role': 'user', 'content': 'Hello'}].",
            )


def _template_arguments(arguments: Any, has_tools: bool, rows: Sequence[Row]) -> dict[str, Any]:
    check_type("chat_template_kwargs", arguments, Mapping, "a dict, such as {'enable_thinking': False}")
    for name in arguments or ():
        if not isinstance(name, str) or name in _SET_BY_US or (name == "tools" and has_tools):
            raise ValueError(f"chat_template_kwargs has {name!r}, which is not yours to set here. Drop it.")
    if arguments and all(isinstance(row.prompt, str) for row in rows):
        raise ValueError(
            "chat_template_kwargs is set, but every prompt is text, which is used as it is. Give messages, "
            "or drop chat_template_kwargs."
        )
    return dict(arguments or {})


def _envs(env: Any, config: Any, rows: Sequence[Row]) -> dict[str | None, partial[Any]]:
    if isinstance(env, str):
        return {None: _registered(env, config)}
    if env is not None:
        if not callable(env):
            raise TypeError(f"env is {env!r}. Give a skyrl-gym id or a class: each episode makes its own.")
        return {None: partial(env, env_config=config)}
    envs: dict[str | None, partial[Any]] = {}
    for row in rows:
        name = row.columns.get("env_class")
        if not isinstance(name, str):
            raise RowError(row.where, "nothing scores it. Give reward=, env=, or the column 'env_class'.")
        if name not in envs:
            try:
                envs[name] = _registered(name, config)
            except ValueError as error:
                raise RowError(row.where, str(error)) from None
    return envs


def _registered(name: str, config: Any) -> partial[Any]:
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
