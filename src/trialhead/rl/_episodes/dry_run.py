"""Tries a run's template, rewards and environments without its model, for `RLTrainer.plan`."""

from __future__ import annotations

import contextlib

from jinja2 import TemplateError

from trialhead._model.capture import short_repr
from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._episodes.batch import EpisodeBatch
from trialhead.rl._episodes.chat import Chat, Conversation
from trialhead.rl._records import Episode
from trialhead.rl._spec import RunSpec
from trialhead.rl.generation import Completion

_REPLIES = ("", "42", "I don't know.")
_QUESTION = [{"role": "user", "content": "Why?"}]


def try_template(spec: RunSpec, chat: Chat) -> list[str]:
    """A line for each thing that was tried."""
    ends = ", ".join(sorted(chat.decode([token]) for token in chat.end_tokens)) or "no token"
    lines = [f"A reply ends at {ends}."]
    if all(isinstance(row.prompt, str) for row in (*spec.rows, *spec.eval_rows)):
        return [*lines, "The prompts are text, so no chat template is used."]
    if chat.is_plain:
        lines.append("The model has no chat template, so messages are written as 'User: ...' lines.")
    try:
        chat.opening([{"role": "system", "content": "Be brief."}, *_QUESTION])
        lines.append("A system prompt is shown.")
    except TemplateError as error:
        lines.append(f"A system prompt is refused: {error}")
    if spec.task.tools:
        lines.append(f"Tools are shown, and calls to them can be read: {', '.join(spec.task.tools)}.")
        return lines
    return [*lines, *(_try_role(chat, role) for role in ("user", "tool"))]


def try_rewards(spec: RunSpec, chat: Chat, context: float) -> list[str]:
    """Plays made-up replies to the first row. It forks, and runs the user's code.

    A failure is only told, since these replies may be malformed. What would end a run is raised.
    """
    with contextlib.closing(SandboxPool(spec.task, spec.sandbox)) as pool:
        batch = EpisodeBatch(spec, chat, pool, context, [(0, 0)], len(_REPLIES), False, 0)
        while not batch.finished:
            for turn in batch.turns(wait=True):
                tokens = _reply(chat, _REPLIES[turn.episode])[: turn.max_new_tokens]
                batch.reply(turn, Completion(tokens, [0.0] * len(tokens), False))
    redact = spec.task.secrets().redact
    return [
        redact(f"The reply {short_repr(text)} to {spec.rows[0].where} {_outcome(episode)}")
        for text, episode in zip(_REPLIES, batch.groups[0].episodes, strict=True)
    ]


def _try_role(chat: Chat, role: str) -> str:
    what = f"After a reply, a message from {role!r}"
    try:
        conversation = Conversation(chat, _QUESTION, opening := chat.opening(_QUESTION))
        conversation.observe(_reply(chat, "Because."), [{"role": role, "content": "Go on."}])
    except TemplateError as error:
        return f"{what} is refused: {error}"
    shown = "is shown as from 'user'" if conversation.recast_roles else "is shown"
    is_kept = conversation.context.text.startswith(opening.text)
    return f"{what} {shown}{'' if is_kept else ', and the earlier turn is rewritten'}."


def _reply(chat: Chat, text: str) -> list[int]:
    tokens = [*chat.tokenizer.encode(text, add_special_tokens=False), *sorted(chat.end_tokens)[:1]]
    return tokens or list(chat.encode(" ", as_text=True))


def _outcome(episode: Episode) -> str:
    if episode.failure:
        return f"fails. {episode.failure.splitlines()[0]}"
    parts = ", ".join(f"{name}={value:g}" for name, value in episode.metrics.items())
    return f"earns {episode.reward:g}{f' ({parts})' if parts else ''}."
