"""A process that runs the user's reward function, or one environment at a time, and answers each call."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import psutil

from trialhead._model.capture import short_repr
from trialhead._os import process_trees
from trialhead.rl._checks import is_finite_number
from trialhead.rl._envs.task import Task
from trialhead.rl._rows import Messages, messages_problem, missing_column

_SPARE_FILES, _SPARE_THREADS = 128, 64  # Room for connection and thread pools that are meant to last.


class Call(NamedTuple):
    method: Literal["score", "begin", "step", "end"]
    arguments: tuple[Any, ...] = ()


class Answer(NamedTuple):
    value: Any = None
    failure: str | None = None  # Costs the episode.
    bad_input: str | None = None  # Ends the run.
    leak: str | None = None  # The process must be replaced.


class Step(NamedTuple):
    reward: float
    done: bool
    observations: Messages


class _BadInput(Exception):
    pass


class _MissingColumn(KeyError):
    columns: tuple[str, ...] = ()


class _Columns(dict[str, Any]):
    """Tells a missing column from any other `KeyError` in the user's code."""

    def __missing__(self, key: str) -> Any:
        error = _MissingColumn(key)
        error.columns = tuple(self)
        raise error


class SandboxServer:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._env: Any = None
        self._process = psutil.Process()
        self._files = self._process.num_fds()

    def serve(self, connection: Connection) -> None:
        while True:
            for call in connection.recv():
                answer = self._answer(call)
                for stream in (sys.stdout, sys.stderr):
                    stream.flush()
                leak = self._leak() if self._env is None else None
                connection.send(answer._replace(leak=leak))
                if leak:
                    connection.recv()  # Stays, so that its descendants can be found and killed with it.

    def score(self, completion: str, columns: dict[str, Any]) -> float:
        assert self._task.reward
        return _finite(self._task.reward(completion, _Columns(columns)), completion)

    def begin(self, messages: Messages, columns: dict[str, Any]) -> Messages:
        envs = self._task.envs
        extras = {name: value for name, value in columns.items() if name not in ("prompt", "env_class")}
        create = envs[None if None in envs else columns["env_class"]]
        self._env = create(extras=_Columns(extras, max_turns=self._task.max_turns))
        if hasattr(self._env, "init"):
            messages, _ = self._env.init(messages)
        return _messages(messages, "what init returned")

    def step(self, action: str) -> Step:
        output = self._env.step(action)
        if not isinstance(output, Mapping) or not {"reward", "done"} <= output.keys():
            raise _BadInput(
                f"step returned {short_repr(output)}. Return a dict of observations, reward and done."
            )
        observations = _messages(output.get("observations") or [], "the observation")
        return Step(_finite(output["reward"], action), bool(output["done"]), observations)

    def end(self) -> dict[str, float]:
        metrics = self._env.get_metrics() if hasattr(self._env, "get_metrics") else None
        self._close_env()
        return {str(name): float(value) for name, value in (metrics or {}).items() if is_finite_number(value)}

    def _answer(self, call: Call) -> Answer:
        try:
            return Answer(getattr(self, call.method)(*call.arguments))
        except _BadInput as error:
            return Answer(bad_input=str(error))
        except _MissingColumn as error:
            return Answer(bad_input=missing_column(error.args[0], error.columns))
        except BaseException as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
            text = f"raised {type(error).__name__}: {error}\n{''.join(traceback.format_list(frames))}"
            if os.getpid() == self._process.pid:
                with contextlib.suppress(Exception):
                    self._close_env()
            return Answer(failure=text.rstrip().encode(errors="backslashreplace").decode())
        finally:
            if os.getpid() != self._process.pid:
                os._exit(0)  # The user's code forked, and this is its child, which must not answer too.

    def _close_env(self) -> None:
        env, self._env = self._env, None
        if hasattr(env, "close"):
            env.close()

    def _leak(self) -> str | None:
        if children := process_trees.children_of(self._process.pid):
            return f"left {len(children)} child process{'es' * (len(children) > 1)} behind"
        if (threads := threading.active_count()) > _SPARE_THREADS:
            return f"left {threads - 1} threads running"
        if (files := self._process.num_fds() - self._files) > _SPARE_FILES:
            return f"left {files} files open"
        return None


def _finite(reward: Any, completion: str) -> float:
    with contextlib.suppress(AttributeError, ValueError, RuntimeError):
        reward = reward.item()  # NumPy's and torch's scalars.
    if not is_finite_number(reward):
        raise _BadInput(
            f"the reward for {short_repr(completion)} is {short_repr(reward)}. Return a finite number."
        )
    return float(reward)


def _messages(messages: Any, what: str) -> Messages:
    if problem := messages_problem(messages):
        raise _BadInput(f"{what} {problem}. Give a list of messages, each with a role and content.")
    for message in messages:
        message["content"].encode()  # Half a character costs the episode here. In a tokenizer, the run.
    return [dict(message) for message in messages]
