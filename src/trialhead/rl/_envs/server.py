"""A process that runs the user's rewards or tools, or one environment at a time, and answers each call."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import json
import os
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import psutil

from trialhead._model.capture import short_repr
from trialhead._os import process_trees
from trialhead.rl._checks import is_finite_number
from trialhead.rl._envs import rewards
from trialhead.rl._envs.rewards import BadInput, Columns, MissingColumn, Reply, Score, ScoreCall
from trialhead.rl._envs.task import Task
from trialhead.rl._rows import Messages, messages_problem, missing_column

_SPARE_FILES, _SPARE_THREADS = 128, 64  # Room for connection and thread pools that are meant to last.


class Call(NamedTuple):
    method: Literal["score", "tool", "begin", "step", "end"]
    arguments: tuple[Any, ...] = ()
    concurrent: bool = False  # An async reward, which is awaited together with the others.


class Answer(NamedTuple):
    value: Any = None
    failure: str | None = None  # Costs the episode.
    bad_input: str | None = None  # Ends the run.
    leak: str | None = None  # The process must be replaced.


class Step(NamedTuple):
    reward: float
    done: bool
    observations: Messages


class ToolResult(NamedTuple):
    text: str
    is_error: bool


def too_slow(timeout_s: float) -> str:
    return f"gave no answer within Sandbox(timeout_s={timeout_s:g})"


class SandboxServer:
    def __init__(self, task: Task, connection: Connection) -> None:
        self._task, self._connection = task, connection
        self._env: Any = None
        self._process = psutil.Process()
        self._files = self._process.num_fds()
        # Rewards written for TRL may start graders that are meant to last. Only more of them are a leak.
        self._may_keep_children = any(scorer.over != "reply" for scorer in task.scorers)
        self._kept_children = 0

    def serve(self) -> None:
        while True:
            timeout_s, calls = self._connection.recv()
            for number, call in calls:
                if not call.concurrent:
                    self._send(number, self._answer(call))
            if concurrent := [(number, call) for number, call in calls if call.concurrent]:
                self._loop.run_until_complete(self._answer_together(concurrent, timeout_s))

    def score(self, index: int, replies: Sequence[Reply], state: Mapping[str, Any]) -> list[Score]:
        call = ScoreCall(self._task.scorers[index], replies, state)
        return call.finish(self._awaited(call.start()))

    def tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """An error goes to the model, which may have caused it and can try again."""
        try:
            result = self._awaited(self._task.tools[name](**arguments))
        except Exception as error:
            return ToolResult(_encodable(f"Error: {type(error).__name__}: {error}"), True)
        if isinstance(result, (dict, list)):
            with contextlib.suppress(TypeError):  # JSON has only plain keys.
                result = json.dumps(result, ensure_ascii=False, default=str)
        return ToolResult(_encodable(str(result)), False)

    def begin(self, messages: Messages, columns: dict[str, Any]) -> Messages:
        envs = self._task.envs
        extras = {name: value for name, value in columns.items() if name not in ("prompt", "env_class")}
        create = envs[None if None in envs else columns["env_class"]]
        self._env = create(extras=Columns(extras, max_turns=self._task.max_turns))
        if hasattr(self._env, "init"):
            messages, _ = self._awaited(self._env.init(messages))
        return _messages(messages, "what init returned")

    def step(self, action: str) -> Step:
        output = self._awaited(self._env.step(action))
        if not isinstance(output, Mapping) or not {"reward", "done"} <= output.keys():
            raise BadInput(
                f"step returned {short_repr(output)}. Return a dict of observations, reward and done."
            )
        observations = _messages(output.get("observations") or [], "the observation")
        return Step(rewards.finite_reward(output["reward"], action), bool(output["done"]), observations)

    def end(self) -> dict[str, float]:
        metrics = self._awaited(self._env.get_metrics()) if hasattr(self._env, "get_metrics") else None
        self._close_env()
        return {str(name): float(value) for name, value in (metrics or {}).items() if is_finite_number(value)}

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the life of the process, since clients and semaphores belong to the loop that they met."""
        return asyncio.new_event_loop()

    def _awaited(self, value: Any) -> Any:
        return self._loop.run_until_complete(value) if inspect.isawaitable(value) else value

    def _answer(self, call: Call) -> Answer:
        try:
            return Answer(getattr(self, call.method)(*call.arguments))
        except BaseException as error:
            return self._answer_for(error)

    async def _answer_together(self, calls: Sequence[tuple[int, Call]], timeout_s: float) -> None:
        """Calls may queue behind the user's own limit, so they are late only once none has been answered."""
        numbers = {asyncio.create_task(self._score_async(*call.arguments)): number for number, call in calls}
        while numbers:
            done, late = await asyncio.wait(numbers, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            for task in done or late:
                answer = task.result() if done else Answer(failure=too_slow(timeout_s))
                task.cancel()
                self._send(numbers.pop(task), answer, is_idle=not numbers)

    async def _score_async(self, index: int, replies: Sequence[Reply], state: Mapping[str, Any]) -> Answer:
        try:
            call = ScoreCall(self._task.scorers[index], replies, state)
            return Answer(call.finish(await call.start()))
        except BaseException as error:
            return self._answer_for(error)

    def _answer_for(self, error: BaseException) -> Answer:
        self._leave_if_forked()
        if isinstance(error, BadInput):
            return Answer(bad_input=str(error))
        if isinstance(error, MissingColumn):
            return Answer(bad_input=missing_column(error.args[0], error.columns))
        ours = (__file__, rewards.__file__, asyncio.base_events.__file__)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in ours]
        text = f"raised {type(error).__name__}: {error}\n{''.join(traceback.format_list(frames))}"
        with contextlib.suppress(Exception):
            self._close_env()
        return Answer(failure=_encodable(text.rstrip()))

    def _send(self, number: int, answer: Answer, is_idle: bool = True) -> None:
        self._leave_if_forked()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        leak = self._leak() if is_idle and self._env is None else None
        self._connection.send((number, answer._replace(leak=leak)))
        if leak:
            self._connection.recv()  # Stays, so that its descendants can be found and killed with it.

    def _leave_if_forked(self) -> None:
        if os.getpid() != self._process.pid:
            os._exit(0)  # The user's code forked, and this is its child, which must not answer too.

    def _close_env(self) -> None:
        env, self._env = self._env, None
        if hasattr(env, "close"):
            self._awaited(env.close())

    def _leak(self) -> str | None:
        children = len(process_trees.children_of(self._process.pid))
        if self._may_keep_children and not self._kept_children:
            self._kept_children = children
        if children > self._kept_children:
            return f"left {children} child process{'es' * (children > 1)} behind"
        if (threads := threading.active_count()) > _SPARE_THREADS:
            return f"left {threads - 1} threads running"
        if (files := self._process.num_fds() - self._files) > _SPARE_FILES:
            return f"left {files} files open"
        return None


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _messages(messages: Any, what: str) -> Messages:
    if problem := messages_problem(messages):
        raise BadInput(f"{what} {problem}. Give a list of messages, each with a role and content.")
    for message in messages:
        message["content"].encode()  # Half a character costs the episode here. In a tokenizer, the run.
    return [dict(message) for message in messages]
