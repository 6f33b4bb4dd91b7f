"""The episodes of one batch. Each goes at its own pace, and asks for a reply whenever it is ready for one."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._envs.rewards import Reply
from trialhead.rl._envs.server import Answer, Call, Step, ToolResult
from trialhead.rl._episodes.chat import Chat, Context, Conversation, ReplyRefused, template_errors
from trialhead.rl._episodes.scoring import Scoring
from trialhead.rl._episodes.template import as_results
from trialhead.rl._records import Episode, Group, TokenSequence
from trialhead.rl._rows import Messages, Row
from trialhead.rl._spec import RunSpec
from trialhead.rl.errors import RowError
from trialhead.rl.generation import Completion


class Turn(NamedTuple):
    """A reply that an episode waits for."""

    episode: int
    tokens: tuple[int, ...]  # They need not begin with the last turn's: a template may rewrite those.
    max_new_tokens: int
    seed: int
    is_last: bool  # No turn can follow.


class _LiveEpisode:
    def __init__(self, number: int, draw: int, row: Row, group: Group, conversation: Conversation) -> None:
        self.number, self.draw, self.row, self.group = number, draw, row, group
        self.conversation = conversation
        self.episode = Episode(conversation.context.tokens, sample=len(group.episodes))
        self.reply: list[int] = []
        self.reply_text = ""
        self.messages: Messages = []  # After the prompt. Kept only where replies are parsed.
        self.tokens: list[int] = []  # Of every reply, and what was added between them.

    def as_reply(self, in_full: bool) -> Reply:
        if not in_full:
            return Reply(self.row.columns, self.reply_text)
        plain = (
            None if isinstance(self.row.prompt, str) else [{"role": "assistant", "content": self.reply_text}]
        )
        return Reply(self.row.columns, self.reply_text, self.messages or plain, self.tokens)

    def accept(self, answer: Answer, who: str) -> bool:
        if answer.bad_input:
            raise RowError(self.row.where, answer.bad_input)
        if answer.leak:
            told = f"{self.row.where}: {who} {answer.leak}. Its process was replaced, and its result stands."
            self.group.notices.append(("rl-environment-leak", told))
        if answer.failure and not self.episode.failure:
            self.episode.failure = f"{self.row.where}: {who} {answer.failure}"
        return not answer.failure


class EpisodeBatch:
    """Knows nothing of who writes the replies. `draws` has each group's seeding number and its row."""

    def __init__(
        self,
        spec: RunSpec,
        chat: Chat,
        pool: SandboxPool,
        context: float,
        draws: Sequence[tuple[int, int]],
        samples: int,
        evaluating: bool,
        version: int,
    ) -> None:
        self._spec, self._task, self._chat, self._pool, self._context = spec, spec.task, chat, pool, context
        self._seed = f"{spec.seed} {evaluating}"
        self._groups = [Group(index, version) for _, index in draws]
        self._live: list[_LiveEpisode] = []
        self._ready: list[_LiveEpisode] = []
        self._ended: list[int] = []
        for (draw, index), group in zip(draws, self._groups, strict=True):
            row = (spec.eval_rows if evaluating else spec.rows)[index]
            opening = chat.opening(row.prompt)
            for _ in range(samples):
                conversation = Conversation(chat, row.prompt, opening)
                self._live.append(live := _LiveEpisode(len(self._live), draw, row, group, conversation))
                group.episodes.append(live.episode)
        self._playing = len(self._live)
        self._scoring = Scoring(self._task.scorers, pool, self._live, _trainer_state(spec, version))
        for live in self._live:
            if self._task.envs:
                self._call_env(live, self._begun, "begin", _as_messages(live.row.prompt), live.row.columns)
            else:
                self._ready.append(live)

    @property
    def calling(self) -> bool:
        """Whether an answer from a reward, a tool or an environment is on its way."""
        return self._pool.is_busy

    @property
    def finished(self) -> bool:
        return not self._playing and not self.calling

    @property
    def groups(self) -> list[Group]:
        """Once it is finished. `failures.settle` then gives the failed episodes their rewards."""
        self._scoring.add_up()
        return self._groups

    def turns(self, wait: bool) -> list[Turn]:
        """Each turn is handed out once. With `wait`, there is none only if no call is on its way."""
        self._pool.poll(wait=False)
        while wait and not self._ready and self.calling:
            self._pool.poll(wait=True)
        ready, self._ready = sorted(self._ready, key=lambda live: live.number), []
        return [self._turn(live) for live in ready]

    def ended(self) -> list[int]:
        """The episodes that have had their last turn since this was last asked."""
        ended, self._ended = self._ended, []
        return ended

    def reply(self, turn: Turn, completion: Completion) -> None:
        live, tokens = self._live[turn.episode], list(completion.tokens)
        episode = live.episode
        episode.trained += range(len(episode.tokens), len(episode.tokens) + len(tokens))
        episode.tokens += tokens
        episode.logprobs += completion.logprobs
        episode.turns += 1
        episode.longest_turn = max(episode.longest_turn, len(tokens))
        episode.truncated |= completion.truncated
        live.reply, live.reply_text = tokens, self._chat.text(tokens)
        live.tokens += tokens
        episode.transcript += live.reply_text
        if self._task.envs:
            self._call_env(live, self._stepped, "step", live.reply_text)
            return
        calls = []
        if self._task.tools or (self._chat.template.declares_format and not isinstance(live.row.prompt, str)):
            live.messages.append(message := live.conversation.message(tokens))
            calls = [call["function"] for call in message.get("tool_calls", ())]
        if self._task.tools:
            episode.metrics = {"tool_calls": 0.0, "tool_errors": 0.0} | episode.metrics
        if calls and self._task.tools and not (turn.is_last or completion.truncated):
            self._call_tools(live, calls, [])
        else:
            self._end(live)

    def _turn(self, live: _LiveEpisode) -> Turn:
        episode, tokens = live.episode, live.conversation.context.tokens
        name = f"{self._seed} {live.draw} {episode.sample} {episode.turns}"  # The same on any worker.
        seed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest(), "little")
        room = int(min(self._spec.algorithm.max_new_tokens, self._context - len(tokens)))
        return Turn(live.number, tokens, room, seed, episode.turns + 1 >= self._task.max_turns)

    def _call(self, live: _LiveEpisode, call: Call, who: str, then: Callable[[Any], None]) -> None:
        def on_answer(answer: Answer) -> None:
            if live.accept(answer, who):
                then(answer.value)
            else:
                self._end(live)

        self._pool.submit(call, on_answer, owner=live if self._task.envs else None)

    def _call_env(self, live: _LiveEpisode, then: Callable[..., None], method: Any, *arguments: Any) -> None:
        self._call(live, Call(method, arguments), "the environment", partial(then, live))

    def _begun(self, live: _LiveEpisode, messages: Messages) -> None:
        if messages != _as_messages(live.row.prompt):
            as_text = isinstance(live.row.prompt, str)
            prompt = "\n".join(message["content"] for message in messages) if as_text else messages
            live.conversation = Conversation(self._chat, prompt, self._checked_opening(live.row, prompt))
            live.episode.prompt = live.conversation.context.tokens
        self._ready.append(live)

    def _checked_opening(self, row: Row, prompt: str | Messages) -> Context:
        with template_errors(row, "what the environment's init returned"):
            opening = self._chat.opening(prompt)
        limit = min(self._spec.max_prompt_tokens or self._context, self._context - 1)
        if not 0 < (length := len(opening.tokens)) <= limit:
            problem = f"the environment's init made a prompt of {length} tokens. Keep to 1 to {limit}."
            raise RowError(row.where, problem)
        return opening

    def _stepped(self, live: _LiveEpisode, step: Step) -> None:
        live.episode.reward += step.reward
        has_turns = not step.done and live.episode.turns < self._task.max_turns
        if not (has_turns and self._observe(live, step.observations, "the environment's observation")):
            self._call_env(live, self._closed, "end")

    def _closed(self, live: _LiveEpisode, metrics: dict[str, float]) -> None:
        live.episode.metrics = {f"env_{name}": value for name, value in metrics.items()}
        self._end(live)

    def _call_tools(self, live: _LiveEpisode, calls: list[dict[str, Any]], results: Messages) -> None:
        """One after another, since a call may rest on the one before."""

        def then(result: ToolResult) -> None:
            live.episode.metrics["tool_calls"] += 1
            live.episode.metrics["tool_errors"] += result.is_error
            results.append({"role": "tool", "content": result.text})

        def go_on(result: ToolResult) -> None:
            then(result)
            self._call_tools(live, calls, results)

        for call in calls[len(results) :]:
            if (name := call["name"]) in self._task.tools:
                self._call(live, Call("tool", (name, call["arguments"])), f"the tool {name}", go_on)
                return
            then(ToolResult(f"Error: there is no tool {name!r}, only {list(self._task.tools)}.", True))
        if self._observe(live, results, "a tool's result"):
            live.messages += as_results(results, live.messages[-1])
        else:
            self._end(live)

    def _observe(self, live: _LiveEpisode, observations: Messages, what: str) -> bool:
        """False if there can be no other turn."""
        episode, conversation = live.episode, live.conversation
        before = (*conversation.context.tokens, *live.reply)
        try:
            with template_errors(live.row, what):
                conversation.observe(live.reply, observations)
        except (ReplyRefused, UnicodeError) as error:  # JSON in a call can spell half a character.
            return live.accept(Answer(failure=f"refuses the model's reply: {error}"), "the chat template")
        for role in conversation.recast_roles:
            told = f"The chat template has no place for {role!r} after a reply, so it is shown as 'user'."
            live.group.notices.append(("rl-role-recast", told))
        conversation.recast_roles.clear()
        if len(tokens := conversation.context.tokens) >= self._context:
            episode.truncated = True
            return False
        if tokens[: len(before)] == before:
            added = list(tokens[len(before) :])
            episode.tokens += added
            episode.transcript += self._chat.text(added)
        else:
            said = "\n".join(message["content"] for message in observations)
            added = self._chat.tokenizer.encode(said, add_special_tokens=False, verbose=False)
            episode.earlier.append(
                TokenSequence(episode.prompt, episode.tokens, episode.trained, episode.logprobs)
            )
            episode.prompt, episode.tokens, episode.trained, episode.logprobs = tokens, [], [], []
            episode.transcript += f"\n{said}\n"
        live.tokens += added
        self._ready.append(live)
        return True

    def _end(self, live: _LiveEpisode) -> None:
        self._playing -= 1
        self._ended.append(live.number)
        (self._scoring.failed if live.episode.failure else self._scoring.ended)(live)


def _as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _trainer_state(spec: RunSpec, version: int) -> dict[str, Any]:
    """The fields of Transformers' `TrainerState` that say how far the run has come."""
    algorithm = spec.algorithm
    epoch = version * algorithm.prompts_per_step / len(spec.rows)
    return {"global_step": version, "max_steps": algorithm.steps, "epoch": epoch}
