"""Turns prompts and observations into tokens, without ever tokenizing again what the model sampled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import TemplateError

from trialhead.rl._rows import ROLES, Messages, Row
from trialhead.rl.errors import RowError

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_REPLY = "\ue000reply\ue000"


@contextlib.contextmanager
def template_errors(row: Row, what: str) -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        raise RowError(row.where, f"the chat template refuses {what}: {error}") from None


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.is_plain = not tokenizer.chat_template

    def prompt(self, prompt: str | Messages) -> tuple[int, ...]:
        if isinstance(prompt, str):
            return tuple(self._encode(prompt, special=True))
        return tuple(self._encode(self._render(prompt), special=self.is_plain))

    def observation(self, messages: Messages, last_token: int, as_text: bool) -> list[int]:
        """All that stands between a reply and the next: its end, the messages, and the next one's header."""
        if as_text:
            return self._encode("".join(message["content"] for message in messages))
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        text = self._render([*before, *messages]).partition(_REPLY)[2]
        if last_token in self.tokenizer.all_special_ids or last_token in self.tokenizer.added_tokens_decoder:
            text = text.removeprefix(self.tokenizer.decode([last_token]))  # The model ended its own turn.
        return self._encode(text)

    def text(self, tokens: Sequence[int]) -> str:
        return str(
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def rows_that_fit(self, rows: Sequence[Row], limit: float, why: str, drop: bool) -> list[int]:
        kept, first_error = [], None
        for index, row in enumerate(rows):
            if (length := self._checked_length(row)) <= limit:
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

    def _checked_length(self, row: Row) -> int:
        with template_errors(row, "the prompt"):
            length = len(self.prompt(row.prompt))
        if length == 0:
            raise RowError(row.where, "the prompt has no tokens. Does the model's folder have a tokenizer?")
        return length

    def _render(self, messages: Messages) -> str:
        template = _PLAIN_TEMPLATE if self.is_plain else None
        text: str = self.tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        for message in messages:
            if (role := message["role"]) not in ROLES and message["content"].strip() not in text:
                raise TemplateError(f"it leaves out the message from {role!r}. Give one of {ROLES}.")
        return text

    def _encode(self, text: str, special: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))
