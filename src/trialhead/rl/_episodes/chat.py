"""Between text and tokens: the context of each turn is what the model would see when deployed."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from trialhead.rl._episodes.template import (
    Message,
    Template,
    as_results,
    call_entry,
    from_user,
    shared_length,
)
from trialhead.rl._episodes.tool_calls import ToolCall
from trialhead.rl._rows import Messages, Row
from trialhead.rl._spec import RunSpec
from trialhead.rl.errors import RowError

_ANCHOR_TOKENS = 4  # Enough to hold one character, so that what follows isn't decoded as a text's start.


class ReplyRefused(Exception):
    """The template can write such a turn, but not with this reply in it."""


class Context(NamedTuple):
    text: str
    tokens: tuple[int, ...]


@contextlib.contextmanager
def template_errors(row: Row, what: str) -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        raise RowError(row.where, f"the chat template refuses {what}: {error}") from None


def load_chat(spec: RunSpec) -> Chat:
    from trialhead.rl import _models

    task = spec.task
    has_messages = not all(isinstance(row.prompt, str) for row in (*spec.rows, *spec.eval_rows))
    chat = Chat(
        _models.load_tokenizer(spec),
        _models.declared_end_tokens(spec),
        task.tools,
        task.template_arguments,
        has_messages,
    )
    if unused := chat.template.unused_arguments():
        raise ValueError(
            f"chat_template_kwargs has {unused[0]!r}, which the chat template never reads. Drop it."
        )
    if task.tools:
        chat.template.check_tools()
    return chat


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        declared_ends: Iterable[int] = (),
        tools: Mapping[str, Callable[..., Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        has_messages: bool = True,
    ) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer, tools or {}, template_arguments or {})
        self.is_plain = self.template.is_plain
        ends = {tokenizer.eos_token_id, *declared_ends} - {None}
        self.end_tokens = frozenset(ends | self._end_of_turn(ends) if has_messages else ends)
        self._unseen = self.end_tokens | {tokenizer.pad_token_id}

    def opening(self, prompt: str | Messages) -> Context:
        if isinstance(prompt, str):
            return Context(prompt, self.encode(prompt, as_text=True))
        self.template.check_prompt(prompt)
        text = self.template.render(prompt)
        return Context(text, self.encode(text))

    def encode(self, text: str, as_text: bool = False) -> tuple[int, ...]:
        """A model's template writes its own BOS. Other text gets the tokenizer's, unless it has one."""
        tokens = tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        start = self._start_tokens if as_text or self.is_plain else ()
        return tokens if tokens[: len(start)] == start else start + tokens

    def text(self, tokens: Sequence[int]) -> str:
        """What rewards and environments see: all but the end and pad tokens."""
        return self.decode([token for token in tokens if token not in self._unseen])

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """SentencePiece drops a text's first space, which counts where the text goes on from `after`."""
        anchor = list(after[-_ANCHOR_TOKENS:])
        options = {"clean_up_tokenization_spaces": False, "spaces_between_special_tokens": False}
        whole: str = self.tokenizer.decode([*anchor, *tokens], **options)
        return whole[len(self.tokenizer.decode(anchor, **options)) :] if anchor else whole

    def rows_that_fit(self, rows: Sequence[Row], limit: float, why: str, drop: bool) -> list[int]:
        kept, first_error = [], None
        for index, row in enumerate(rows):
            if (length := self.prompt_length(row)) <= limit:
                kept.append(index)
                continue
            advice = "Shorten it" if drop else "Shorten it, or pass long_prompts='drop'"
            problem = f"the prompt has {length} tokens, and the limit is {limit} ({why}). {advice}."
            first_error = first_error or RowError(row.where, problem)
            if not drop:
                break
        if first_error and not (drop and kept):
            raise first_error
        return kept

    def prompt_length(self, row: Row) -> int:
        with template_errors(row, "the prompt"):
            length = len(self.opening(row.prompt).tokens)
        if length == 0:
            raise RowError(row.where, "the prompt has no tokens. Does the model's folder have a tokenizer?")
        return length

    @functools.cached_property
    def _start_tokens(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text. An end token that it puts after one has no place here."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        pairs = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
        return tuple(token for token, _ in itertools.takewhile(lambda pair: pair[1], pairs))

    def _end_of_turn(self, declared: set[int]) -> set[int]:
        """The template's, if the model doesn't declare it, as a base model with a chat template may not."""
        last, answered = (self._leading_added_tokens(text) for text in self.template.endings)
        # Some templates open the next turn even when they aren't asked to.
        openers = self._leading_added_tokens(self.template.beginning)
        shared = itertools.takewhile(lambda it: it not in openers, last[: shared_length(last, answered)])
        ending = list(shared) or last[:1] or answered[:1]
        return set() if declared.intersection(ending) else set(ending[-1:])

    def _leading_added_tokens(self, text: str) -> list[int]:
        """Only those that touch: after a line break, the next turn has begun."""
        added, found, text = self.tokenizer.get_added_vocab(), [], text.lstrip()
        while name := max(
            (name for name in added if name.strip() and text.startswith(name)), key=len, default=""
        ):
            found.append(added[name])
            text = text.removeprefix(name)
        return found


class Conversation:
    """One episode's messages, and the context of its next turn."""

    def __init__(self, chat: Chat, prompt: str | Messages, opening: Context) -> None:
        self._chat, self._template = chat, chat.template
        self._messages = None if isinstance(prompt, str) else list(prompt)
        self.context = opening
        self.recast_roles: set[str] = set()  # Those that the template can't show after a reply.

    def message(self, reply: Sequence[int], with_calls: bool = True) -> Message:
        """A reply to the present context, as a server would parse it."""
        assert self._messages is not None
        turn, context = len(self._messages), self.context.tokens
        if with_calls and self._template.declares_format:
            with contextlib.suppress(Exception):  # It raises on what a model can well write.
                return self._as_declared(reply, turn)
        body = reply[:-1] if reply[-1] in self._chat.end_tokens else reply
        return self._template.parse(self._chat.decode(body, after=context), turn, with_calls)

    def observe(self, reply: Sequence[int], observations: Messages) -> None:
        """The next context begins with the tokens so far, unless the template has changed their text."""
        chat, as_text = self._chat, self._messages is None
        tokens = (*self.context.tokens, *reply)
        text = self.context.text + chat.decode(reply, after=self.context.tokens)
        ways: list[tuple[Messages | None, str]]
        if as_text:
            ways = [(None, text + "".join(message["content"] for message in observations))]
        else:
            ways = self._renderings(reply, observations)
        encoded = [(messages, Context(whole, chat.encode(whole, as_text))) for messages, whole in ways]
        for messages, context in encoded:
            if context.tokens[: len(tokens)] == tokens:
                self._messages, self.context = messages, context
                return
        canonical = chat.encode(text, as_text)  # A model may spell a text in other tokens, which it keeps.
        for messages, (whole, fresh) in encoded:
            if whole.startswith(text) and fresh[: len(canonical)] == canonical:
                self._messages, self.context = messages, Context(whole, tokens + fresh[len(canonical) :])
                return
        self._messages, self.context = encoded[0]

    def _renderings(self, reply: Sequence[int], observations: Messages) -> list[tuple[Messages | None, str]]:
        """The conversation and its text, with the reply as it is and without the spaces around it."""
        assert self._messages is not None
        message = self.message(reply)
        calls = len(message.get("tool_calls", ()))
        calls_apart, recast = self._template.form_for(calls, observations)
        if calls and not calls_apart:
            message = self.message(reply, with_calls=False)
        if recast:
            self.recast_roles.update({each["role"] for each in observations} - {"user"})
        observations = from_user(observations) if recast else as_results(observations, message)
        # Some templates refuse a call that comes with both reasoning and content.
        bare = {key: value for key, value in message.items() if key in ("role", "content", "tool_calls")}
        for form in (message, bare):
            contents = dict.fromkeys([form["content"], form["content"].strip()])
            options = [[*self._messages, {**form, "content": it}, *observations] for it in contents]
            try:
                return [(messages, self._template.render(messages)) for messages in options]
            except TemplateError as error:
                refusal = error
        raise ReplyRefused(str(refusal))

    def _as_declared(self, reply: Sequence[int], turn: int) -> Message:
        tools = {"tools": self._template.tools} if self._template.tools else {}
        parsed = self._chat.tokenizer.parse_response(list(reply), prefix=list(self.context.tokens), **tools)
        functions = [call["function"] for call in parsed.pop("tool_calls", None) or ()]
        calls = [ToolCall(str(it["name"]), dict(it.get("arguments") or {})) for it in functions]
        entries = [call_entry(call, turn, index) for index, call in enumerate(calls)]
        message = {**parsed, "role": "assistant", "content": parsed.get("content") or ""}
        return {**message, "tool_calls": entries} if entries else message
