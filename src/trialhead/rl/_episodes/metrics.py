"""What a batch of groups comes to, in numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from trialhead.rl._records import Episode, Group
from trialhead.rl._rows import Row


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.played]


def of_rollouts(groups: Sequence[Group]) -> dict[str, float]:
    episodes = episodes_of(groups)
    started = [episode for episode in episodes if episode.turns]
    return {
        "reward": _mean(episode.reward for episode in episodes),
        "reward_max": max((e.reward for e in episodes if not math.isnan(e.reward)), default=math.nan),
        "equal_reward_groups": _mean(not group.has_signal() for group in groups if len(group.episodes) > 1),
        "truncated": _mean(episode.truncated for episode in started),
        "reply_tokens": _mean(episode.sampled_tokens for episode in started),
        "turns": _mean(episode.turns for episode in started),
        **_counts(episodes),
        **_own_metrics(episodes),
    }


def of_evaluation(groups: Sequence[Group], rows: Sequence[Row], samples: int) -> dict[str, float]:
    """An episode passes if it didn't fail, and its reward is above 0."""
    parts = {"": list(groups)}
    for group in groups:
        if (source := rows[group.row].columns.get("data_source")) is not None:
            parts.setdefault(f"_{source}", []).append(group)
    if len(parts) == 2 and all(len(part) == len(groups) for part in parts.values()):
        parts.popitem()
    metrics = {}
    for suffix, part in parts.items():
        metrics[f"reward{suffix}"] = _mean(episode.reward for episode in episodes_of(part))
        metrics[f"pass_at_{samples}{suffix}"] = _mean(
            any(episode.reward > 0 and not episode.failure for episode in group.played) for group in part
        )
    episodes = episodes_of(groups)
    metrics["std"] = math.sqrt(_mean((episode.reward - metrics["reward"]) ** 2 for episode in episodes))
    metrics |= _counts(episodes) | _own_metrics(episodes)
    return {f"eval_{name}": value for name, value in metrics.items()}


def _counts(episodes: Sequence[Episode]) -> dict[str, float]:
    failed = sum(episode.failure is not None for episode in episodes)
    return {"episodes": len(episodes) - failed, "failed_episodes": failed}


def _own_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {name: _mean(episode.metrics.get(name, math.nan) for episode in episodes) for name in names}


def _mean(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return math.fsum(known) / len(known) if known else math.nan
