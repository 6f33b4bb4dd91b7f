"""What a batch of groups comes to, in numbers and in sample episodes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from trialhead.rl._episodes.chat import Chat
from trialhead.rl._records import Episode, Group
from trialhead.rl._rows import Row

_SAMPLE_CHARACTERS = 600


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def of_rollouts(groups: Sequence[Group]) -> dict[str, float]:
    episodes = episodes_of(groups)
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {
        "reward": _mean(episode.reward for episode in episodes),
        "reward_max": max((episode.reward for episode in episodes), default=math.nan),
        "equal_reward_groups": _mean(not group.has_signal() for group in groups if len(group.episodes) > 1),
        "truncated": _mean(episode.truncated for episode in episodes),
        "reply_tokens": _mean(len(episode.trained) for episode in episodes),
        "turns": _mean(episode.turns for episode in episodes),
        "episodes": len(episodes),
        "failed_episodes": sum(len(group.failures) for group in groups),
        **{f"env_{name}": _mean(e.metrics[name] for e in episodes if name in e.metrics) for name in names},
    }


def of_evaluation(groups: Sequence[Group], rows: Sequence[Row], samples: int) -> dict[str, float]:
    """An episode passes if its reward is above 0. A failed one doesn't pass, and has no reward to average."""
    parts = {"": list(groups)}
    for group in groups:
        if (source := rows[group.row].columns.get("data_source")) is not None:
            parts.setdefault(f"_{source}", []).append(group)
    if len(parts) == 2 and all(len(part) == len(groups) for part in parts.values()):
        parts.popitem()
    metrics = {}
    for suffix, part in parts.items():
        metrics[f"eval_reward{suffix}"] = _mean(episode.reward for episode in episodes_of(part))
        metrics[f"eval_pass_at_{samples}{suffix}"] = _mean(
            any(e.reward > 0 for e in g.episodes) for g in part
        )
    return {**metrics, "eval_failed_episodes": sum(len(group.failures) for group in groups)}


def sample_episodes(groups: Sequence[Group], chat: Chat) -> list[dict[str, Any]]:
    """The best, the median and the worst. A multi-turn completion includes its observations."""
    ranked = sorted(episodes_of(groups), key=lambda episode: -episode.reward)
    places = sorted({0, len(ranked) // 2, len(ranked) - 1}) if ranked else []
    return [
        {
            "prompt": _clipped(chat.text(episode.prompt)),
            "completion": _clipped(chat.text(episode.tokens)),
            "reward": episode.reward,
        }
        for episode in (ranked[place] for place in places)
    ]


def _clipped(text: str) -> str:
    half = _SAMPLE_CHARACTERS // 2
    return text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return math.fsum(listed) / len(listed) if listed else math.nan
