"""Writes each batch's episodes to the run's storage, and keeps them all within a cap."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from trialhead._history import episodes as layout
from trialhead._model.units import format_bytes
from trialhead._storage import Storage, StorageError
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._notes import note
from trialhead.rl._records import Episode, Group
from trialhead.rl._rows import Row


class EpisodeStore:
    def __init__(self, storage: Storage, cap: int, resumed_at: int, redact: Callable[[str], str]) -> None:
        self._storage, self._cap, self._redact = storage, cap, redact
        self._told: set[str] = set()
        files = layout.stored_files(storage)
        # These steps died with an earlier attempt. They are played again, or not at all.
        self._remove([file.path for file in files if file.step > resumed_at])
        self._sizes = {file.path: file.size for file in files if file.step <= resumed_at}  # Oldest first.

    def write(
        self, split: layout.Split, step: int, groups: Sequence[Group], rows: Sequence[Row], chat: Chat
    ) -> None:
        if not self._cap or not groups:
            return
        prompt_text = functools.cache(lambda tokens: self._redact(chat.decode(tokens)))
        records = [
            {
                **episode.metrics,
                **self._outcome(episode),
                "step": step,
                "split": split,
                "group": place,
                "row": rows[group.row].where,
                "prompt": prompt_text(episode.sequences[0].prompt),
            }
            for place, group in enumerate(groups)
            for episode in sorted(group.played, key=lambda episode: episode.sample)
        ]
        path, data = layout.path_of(split, step), layout.to_parquet(records)
        if len(data) > self._cap:
            size = format_bytes(len(data))
            self._tell("rl-episodes-unsaved", f"The episodes of step {step} are not saved: they take {size}")
            return
        self._make_room(path, len(data))
        try:
            self._storage.write(path, data)
            self._sizes[path] = len(data)
        except StorageError as error:  # Training is worth more than its record.
            note("warning", "rl-episodes-unsaved", f"The episodes of step {step} are not saved. {error}")

    def _outcome(self, episode: Episode) -> dict[str, Any]:
        return {
            "sample": episode.sample,
            "completion": self._redact(episode.transcript),
            "reward": episode.reward,
            "turns": episode.turns,
            "tokens": episode.sampled_tokens,
            "truncated": episode.truncated,
            "failure": episode.failure and self._redact(episode.failure),
            "extra": json.dumps(self._redacted(episode.extra)) if episode.extra else None,
        }

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._redact(key): self._redacted(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._redacted, value))
        return self._redact(value) if isinstance(value, str) else value

    def _make_room(self, path: str, size: int) -> None:
        self._sizes.pop(path, None)  # An evaluation is played again on resuming.
        excess, oldest = sum(self._sizes.values()) + size - self._cap, []
        while excess > 0:
            oldest.append(next(iter(self._sizes)))
            excess -= self._sizes.pop(oldest[-1])
        if oldest:
            self._tell("rl-episodes-deleted", "The oldest saved episodes are being deleted to make room")
            self._remove(oldest)

    def _remove(self, paths: list[str]) -> None:
        try:
            self._storage.remove(paths)
        except StorageError as error:
            note(
                "warning",
                "rl-episodes-kept",
                f"Saved episodes that should have gone are still there. {error}",
            )

    def _tell(self, code: str, what: str) -> None:
        if code not in self._told:
            self._told.add(code)
            note(
                "info",
                code,
                f"{what}, and max_episode_bytes is {format_bytes(self._cap)}. Raise it to keep more.",
            )
