"""The two ways to write a reward function: of one reply, or of lists, as TRL calls them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from trialhead._model.capture import short_repr
from trialhead.rl._checks import is_finite_number
from trialhead.rl._rows import Messages, missing_column
from trialhead.rl.reward import Reward

_LISTS = {"prompts", "completions", "completion_ids"}
_GIVEN = {*_LISTS, "trainer_state", "log_metric", "log_extra"}


class BadInput(Exception):
    """A fault of the user's data or code that would recur, so it ends the run."""


class MissingColumn(KeyError):
    columns: tuple[str, ...] = ()


class Columns(dict[str, Any]):
    """Tells a missing column from any other `KeyError` in the user's code."""

    def __missing__(self, key: str) -> Any:
        error = MissingColumn(key)
        error.columns = tuple(self)
        raise error


class Reply(NamedTuple):
    """An episode, as a reward sees it. Only a function of lists is sent the last two."""

    columns: dict[str, Any]
    text: str  # Of its last turn.
    messages: Messages | None = None  # All after the prompt, if that was messages.
    tokens: list[int] | None = None


class Score(NamedTuple):
    value: float  # NaN if the reward doesn't apply.
    metrics: dict[str, float]
    extra: dict[str, Any]


class Scorer(NamedTuple):
    function: Callable[..., Any]
    name: str | None  # None for a lone function, which is not logged apart.
    weight: float
    over: Literal["reply", "group", "batch"]
    keywords: frozenset[str]  # What a function of lists is given.

    @property
    def is_async(self) -> bool:
        return is_async(self.function)

    @property
    def title(self) -> str:
        return "the reward function" if self.name is None else f"the reward {self.name!r}"


class ScoreCall:
    """One call of a reward function, and what that logs."""

    def __init__(self, scorer: Scorer, replies: Sequence[Reply], state: Mapping[str, Any]) -> None:
        self._scorer, self._replies, self._state = scorer, replies, state
        self._metrics: dict[str, list[float]] = {}
        self._extra: list[dict[str, Any]] = [{} for _ in replies]

    def start(self) -> Any:
        """What the function returns, which may have to be awaited."""
        scorer, replies = self._scorer, self._replies
        if scorer.over == "reply":
            return scorer.function(replies[0].text, Columns(replies[0].columns))
        given = {
            "prompts": [reply.columns["prompt"] for reply in replies],
            "completions": [reply.messages or reply.text for reply in replies],
            "completion_ids": [reply.tokens for reply in replies],
            "trainer_state": SimpleNamespace(**self._state),
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
        }
        columns = {name: [reply.columns.get(name) for reply in replies] for name in scorer.keywords - _GIVEN}
        return scorer.function(**columns, **{name: given[name] for name in scorer.keywords & _GIVEN})

    def finish(self, returned: Any) -> list[Score]:
        scorer, replies = self._scorer, self._replies
        values = [returned] if scorer.over == "reply" else self._one_for_each(returned, "returned")
        metrics = {name: math.fsum(logged) / len(logged) for name, logged in self._metrics.items()}
        return [
            Score(self._number(value, reply.text), metrics, extra)
            for value, reply, extra in zip(values, replies, self._extra, strict=True)
        ]

    def _number(self, value: Any, text: str) -> float:
        scorer, value = self._scorer, _plain(value)
        of_lists = scorer.over != "reply"
        if value is None and (of_lists or scorer.name is not None):
            return math.nan
        if of_lists and isinstance(value, float) and math.isnan(value):  # TRL takes it for None.
            return math.nan
        return finite_reward(value, text, "the reward" if scorer.name is None else scorer.title)

    def _one_for_each(self, values: Any, verb: str) -> list[Any]:
        count = len(self._replies)
        if not isinstance(values, (str, Mapping)):
            with contextlib.suppress(TypeError):
                values = list(values)
        if not isinstance(values, list) or len(values) != count:
            raise BadInput(
                f"{self._scorer.title} {verb} {short_repr(values)} for {count} completions. Give a list "
                "with one value for each."
            )
        return values

    def _log_metric(self, name: str, value: Any) -> None:
        self._metrics.setdefault(f"logged/{name}", []).append(float(value))

    def _log_extra(self, column: str, values: Any) -> None:
        for extra, value in zip(self._extra, self._one_for_each(values, "logged"), strict=True):
            extra[str(column)] = _as_json(value)


def finite_reward(value: Any, completion: str, what: str = "the reward") -> float:
    if not is_finite_number(value := _plain(value)):
        raise BadInput(f"{what} for {short_repr(completion)} is {short_repr(value)}. Return a finite number.")
    return float(value)


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def make_scorers(reward: Any, columns: set[str]) -> tuple[Scorer, ...]:
    named: dict[Any, Any] = {}
    if isinstance(reward, Mapping):
        if not all(isinstance(name, str) and name for name in reward):
            raise TypeError(f"reward has the keys {short_repr(list(reward))}. Name each reward with text.")
        named = dict(reward)
    elif isinstance(reward, (list, tuple)):
        for each in reward:
            name = name_of(each.function if isinstance(each, Reward) else each).strip("<>")
            named[name if name not in named else f"{name}_{len(named)}"] = each
    else:
        named = {None: reward}
    scorers = tuple(_scorer(name, each, columns) for name, each in named.items())
    if not any(scorer.weight for scorer in scorers):
        raise ValueError("reward has no function with a weight other than 0, so nothing would be learnt.")
    return scorers


def _scorer(name: str | None, given: Any, columns: set[str]) -> Scorer:
    what = "reward" if name is None else f"reward[{name!r}]"
    reward = given if isinstance(given, Reward) else Reward(given)
    if not callable(function := reward.function):
        raise TypeError(
            f"{what} is {short_repr(function)}. Give a function of (completion, row), or "
            "rl.Reward(function, weight)."
        )
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        signature = inspect.signature(lambda completion, row: 0)
    names, binds_pair = signature.parameters.keys(), _binds(signature, "", {})
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    of_one = binds_pair and (not names & _LISTS or names & {"completion", "row"})
    if of_one:
        if reward.over:
            raise TypeError(
                f"{what} has over={reward.over!r}, but takes {signature}, which is one reply. For lists, "
                "take (completions, **kwargs)."
            )
        return Scorer(function, name, reward.weight, "reply", frozenset())
    fixed = function.keywords.keys() if isinstance(function, functools.partial) else set()
    offered = (_GIVEN | columns) - {"prompt", "completion"} - fixed
    keywords = frozenset(offered if takes_any else offered & names)
    if "completion" in names or not (takes_any or names & _LISTS):
        raise TypeError(
            f"{what} takes {signature}. It must take (completion, row), or lists: (completions, **kwargs)."
        )
    for parameter in signature.parameters.values():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and parameter.name not in keywords:
            raise TypeError(
                f"{what} takes {signature}, but {missing_column(parameter.name, sorted(columns))}"
            )
    return Scorer(function, name, reward.weight, reward.over or "group", keywords)


def _binds(signature: inspect.Signature, *arguments: Any) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


def _as_json(value: Any) -> Any:
    if isinstance(value := _plain(value), Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_json, value))
    return value if isinstance(value, (int, float, type(None))) else str(value)


def _plain(value: Any) -> Any:
    with contextlib.suppress(AttributeError, ValueError, RuntimeError):
        return value.item()  # NumPy's and torch's scalars.
    return value
