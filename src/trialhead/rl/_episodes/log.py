"""All that becomes of a batch's episodes, apart from training: metrics, samples, warnings and files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trialhead._model.redaction import HIDDEN
from trialhead._model.secrecy import MIN_SECRET_CHARS, secrets_in_text
from trialhead.rl._episodes import metrics
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._episodes.failures import FailureReporter, settle
from trialhead.rl._episodes.store import EpisodeStore
from trialhead.rl._records import Episode, Group
from trialhead.rl._spec import RunSpec
from trialhead.train._run.program import active_session

_SAMPLE_CHARACTERS = 600


class EpisodeLog:
    """Every learner has one, and gives it the same groups. Only the first one's writes."""

    def __init__(self, spec: RunSpec, chat: Chat, resumed_at: int) -> None:
        self._spec, self._chat, self._secrets = spec, chat, spec.task.secrets()
        self._failures = FailureReporter(spec.task, spec.algorithm.steps, self._redact)
        self._lowest = math.inf
        self._store = None
        self.reached_target = False  # Whether the latest evaluation met `stop_at`.
        session = active_session("report")
        if session.launch.ranks.world_rank == 0:
            self._store = EpisodeStore(session.storage, spec.max_episode_bytes, resumed_at, self._redact)

    def of_step(self, groups: Sequence[Group], step: int) -> dict[str, Any]:
        """The groups have been settled. Raises `EpisodeError` if there is no point in going on."""
        self._record(groups, step, evaluating=False)
        self._failures.require_episodes(groups)
        scored = [episode for episode in metrics.episodes_of(groups) if not math.isnan(episode.reward)]
        self._lowest = min([self._lowest, *(episode.reward for episode in scored)])
        samples = self._samples([episode for episode in scored if not episode.failure])
        return {**metrics.of_rollouts(groups), "samples": samples}

    def of_evaluation(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        settings = self._spec.evaluation
        settle(groups, self._spec.task, evaluating=True, lowest=self._lowest)
        self._record(groups, step, evaluating=True)
        measured = metrics.of_evaluation(groups, self._spec.eval_rows, settings.samples)
        if (target := settings.stop_at) is not None:
            # Where no bad reply has been seen, the lowest reward may itself be good enough.
            failed = (episode for episode in metrics.episodes_of(groups) if episode.failure)
            self.reached_target = measured["eval_reward"] >= target and all(e.reward < target for e in failed)
        return measured

    def _record(self, groups: Sequence[Group], step: int, evaluating: bool) -> None:
        self._failures.report(groups, step)
        if self._store:
            rows = self._spec.eval_rows if evaluating else self._spec.rows
            self._store.write("eval" if evaluating else "train", step, groups, rows, self._chat)

    def _samples(self, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        """The best, the median and the worst."""
        ranked = sorted(episodes, key=lambda episode: -episode.reward)
        places = sorted({0, len(ranked) // 2, len(ranked) - 1}) if ranked else []
        return [
            {
                "prompt": _clipped(self._redact(self._chat.text(episode.sequences[0].prompt))),
                "completion": _clipped(self._redact(episode.transcript)),
                "reward": episode.reward,
            }
            for episode in (ranked[place] for place in places)
        ]

    def _redact(self, text: str) -> str:
        """What only has a credential's form is not remembered, since a model can make up no end of them."""
        for secret in secrets_in_text(text):
            text = text.replace(secret, HIDDEN) if len(secret) >= MIN_SECRET_CHARS else text
        return self._secrets.redact(text)


def _clipped(text: str) -> str:
    half = _SAMPLE_CHARACTERS // 2
    return text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
