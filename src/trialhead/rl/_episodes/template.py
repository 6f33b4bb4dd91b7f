"""A chat template, and what can be learnt of it by having it write small conversations."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from trialhead.rl._episodes import tool_calls
from trialhead.rl._episodes.tool_calls import TAG, CallFormat, ToolCall
from trialhead.rl._rows import ROLES, Messages

Message = dict[str, Any]

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_QUESTION: Message = {"role": "user", "content": "zzquestion"}
_ANSWER, _THOUGHT = "zzanswer", "zzthought"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which they read.


class Template:
    def __init__(self, tokenizer: Any, tools: Mapping[str, Callable[..., Any]], arguments: Mapping[str, Any]):
        self._tokenizer, self.is_plain = tokenizer, not tokenizer.chat_template
        self._arguments = {"chat_template": _PLAIN_TEMPLATE if self.is_plain else None, **arguments}
        if tools:
            self._arguments["tools"] = [_schema(tool) for tool in tools.values()]
        self.tools: list[dict[str, Any]] = self._arguments.get("tools") or []
        self._whole_prompts: set[tuple[str, ...]] = set()
        self._forms: dict[tuple[int, tuple[str, ...]], tuple[bool, bool]] = {}

    def render(self, messages: Messages, for_reply: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=for_reply, tokenize=False, **self._arguments
            )
        except (TypeError, ValueError, LookupError, AttributeError) as error:  # Python's, inside Jinja.
            raise TemplateError(f"{type(error).__name__}: {error}") from None
        return text

    def check_prompt(self, messages: Messages) -> None:
        """Raises `TemplateError` if a message would not reach the model."""
        if (roles := tuple(message["role"] for message in messages)) not in self._whole_prompts:
            self._require_all([], messages)
            self._whole_prompts.add(roles)

    def form_for(self, calls: int, observations: Messages) -> tuple[bool, bool]:
        """Whether a reply's calls go in `tool_calls`, and whether what follows must come from "user"."""
        key = (calls, tuple(message["role"] for message in observations))
        if key not in self._forms:
            self._forms[key] = self._find_form(calls, observations)
        return self._forms[key]

    def unused_arguments(self) -> list[str]:
        if not (given := self._arguments.keys() - {"chat_template", "tools"}):
            return []
        source = self._tokenizer.get_chat_template(self._arguments["chat_template"], self.tools or None)
        return sorted(name for name in given if not re.search(rf"\b{re.escape(name)}\b", source))

    def check_tools(self) -> None:
        shown = self.render([_QUESTION])
        if not all(tool.get("function", tool)["name"] in shown for tool in self.tools):
            raise ValueError(
                "The chat template doesn't show tools to the model. Pass chat_template= one that does, or "
                "describe the tools in the prompt and run them in an environment."
            )
        if not self.call_format and not self.declares_format:
            raise ValueError(
                "The chat template shows tools, but doesn't write a call to one in a form that can be read "
                "back. Pass chat_template= one that does, or set the tokenizer's response_template."
            )

    @property
    def declares_format(self) -> bool:
        return bool(getattr(self._tokenizer, "response_template", None))

    @property
    def beginning(self) -> str:
        """What comes before a conversation's first message."""
        try:
            return self.render([_QUESTION]).partition(_QUESTION["content"])[0]
        except TemplateError:
            return ""

    @functools.cached_property
    def endings(self) -> tuple[str, str]:
        """What follows a reply where it is the last message, and where a user answers it."""
        last = self._written(_reply(_ANSWER)).partition(_ANSWER)[2]
        answered = self._written(_reply(_ANSWER), {**_QUESTION, "content": "zznext"}).partition(_ANSWER)[2]
        return last, answered.partition("zznext")[0]

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        if not self.tools:
            return None
        functions = [tool.get("function", tool) for tool in self.tools]
        types = {
            function["name"]: {
                name: schema.get("type")
                for name, schema in function.get("parameters", {}).get("properties", {}).items()
            }
            for function in functions
        }
        call = ToolCall(tool_calls.EXAMPLE_NAME, tool_calls.EXAMPLE_ARGUMENTS)
        example = self._written(_reply("", [call], turn=0))
        if tool_calls.EXAMPLE_NAME in example:
            return tool_calls.learn_format(_beyond(self._opening, example), types)
        # The calls stay in a reply's text, and the system prompt tells the model how to write them.
        return tool_calls.json_calls("<tool_call>") if "<tool_call>" in self.render([_QUESTION]) else None

    def parse(self, reply: str, turn: int, with_calls: bool = True) -> Message:
        """The message that a server would make of a reply: its reasoning, its content and its calls."""
        thought, content = self._split_reasoning(reply)
        calls: list[ToolCall] = []
        if with_calls and self.call_format:
            thinking, end, answer = content.rpartition("</think>")  # A call that is only pondered is none.
            answer, calls = self.call_format.split(answer)
            content = thinking + end + answer
        header = _beyond(self._head, self._opening)
        if tags := [tag for tag in TAG.findall(header) if "think" not in tag]:  # As "<|message|>".
            _, found, after = content.rpartition(tags[-1])
            content = after if found or not calls else ""
        elif not header.strip():
            content = content.removeprefix(header)
        if footer := TAG.search(self.endings[0]):  # It is no end token if the reply still has it.
            content = content.partition(footer[0])[0]
        return _reply(content, calls, turn) | dict.fromkeys(_REASONING_KEYS if thought else (), thought)

    @functools.cached_property
    def _head(self) -> str:
        """From the end of a question to where the model starts to write."""
        return self._written(for_reply=True)

    @functools.cached_property
    def _opening(self) -> str:
        """From the end of a question to the start of the answer's content."""
        return self._written(_reply(_ANSWER)).partition(_ANSWER)[0]

    @functools.cached_property
    def _reasoning(self) -> re.Pattern[str] | None:
        text = self._written(_reply(_ANSWER) | dict.fromkeys(_REASONING_KEYS, _THOUGHT))
        before, found, after = text.partition(_THOUGHT)
        if not found or not (end := TAG.search(after)):
            return None
        return re.compile(rf"(?s)\s*{tool_calls.loosely(before)}(.*?){re.escape(end[0])}\s*")

    def _split_reasoning(self, reply: str) -> tuple[str, str]:
        """The template may have opened the reasoning for the model, or opened and closed it."""
        match = self._reasoning.match(self._head + reply) if self._reasoning else None
        if not match or match.end(1) < len(self._head):
            return "", reply
        return match[1].strip("\n"), match.string[match.end() :]

    def _written(self, *messages: Message, for_reply: bool = False) -> str:
        """What follows the question. Nothing, if the template refuses."""
        try:
            return self.render([_QUESTION, *messages], for_reply).partition(_QUESTION["content"])[2]
        except TemplateError:
            return ""

    def _find_form(self, calls: int, observations: Messages) -> tuple[bool, bool]:
        if calls:
            reply = _reply("", [ToolCall(f"zzname{n}", {"zzkey": "zzvalue"}) for n in range(calls)], turn=0)
            try:
                shown = self._require_all([_QUESTION, reply], as_results(observations, reply))
                if all(call["function"]["name"] in shown for call in reply["tool_calls"]):
                    return True, False
            except TemplateError:
                pass
        try:  # Twice over, since two replies in a row may be what a template refuses.
            self._require_all([_QUESTION, _reply(_ANSWER), *observations, _reply(_ANSWER)], observations)
        except TemplateError:
            if not all(message["role"] in ROLES for message in observations):
                raise
            self._require_all([_QUESTION, _reply(_ANSWER)], from_user(observations))
            return False, True
        return False, False

    def _require_all(self, before: Messages, messages: Messages) -> str:
        """With marks for their contents, since a short one could be found anywhere."""
        marked = [{**message, "content": f"zzmark{index}z"} for index, message in enumerate(messages)]
        text = self.render([*before, *marked])
        for message, original in zip(marked, messages, strict=True):
            if original["content"] and message["content"] not in text:
                advice = "Reword it as another role's" if message["role"] in ROLES else f"Give one of {ROLES}"
                raise TemplateError(f"it leaves out the message from {message['role']!r}. {advice}.")
        return text


def as_results(observations: Messages, reply: Message) -> Messages:
    """Each message from a tool names the call that it answers."""
    calls = iter(reply.get("tool_calls", ()))
    return [
        {"name": call["function"]["name"], "tool_call_id": call["id"], **message}
        if message["role"] == "tool" and (call := next(calls, None))
        else message
        for message in observations
    ]


def from_user(observations: Messages) -> Messages:
    return [{"role": "user", "content": "\n\n".join(message["content"] for message in observations)}]


def call_entry(call: ToolCall, turn: int, index: int) -> dict[str, Any]:
    """Mistral's templates insist on an id of nine letters and digits."""
    is_valid = call.id and len(call.id) == 9 and call.id.isalnum()
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id if is_valid else f"c{turn:04}{index:04}", "type": "function", "function": function}


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _reply(content: str, calls: Sequence[ToolCall] = (), turn: int = 0) -> Message:
    entries = [call_entry(call, turn, index) for index, call in enumerate(calls)]
    return {"role": "assistant", "content": content, **({"tool_calls": entries} if calls else {})}


def _beyond(start: str, text: str) -> str:
    """The text from where it differs from `start`, which is never within a tag."""
    shared = shared_length(start, text)
    opened = text.rfind("<", 0, shared)
    return text[opened if opened > text.rfind(">", 0, shared) else shared :]


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    """Transformers' own, as in deployment. It wants every argument described, so gaps get their names."""
    from transformers.utils import chat_template_utils as utils

    summary, described, returns = utils.parse_google_format_docstring(inspect.getdoc(tool) or "")
    lines = [
        f"    {name}: {(described or {}).get(name, name)}" for name in inspect.signature(tool).parameters
    ]
    parts = [summary or tool.__name__, "\n".join(["Args:", *lines]) if lines else ""]
    documented = functools.wraps(tool)(lambda: None)
    documented.__doc__ = "\n\n".join(filter(None, [*parts, returns and f"Returns:\n    {returns}"]))
    try:
        return utils.get_json_schema(documented)
    except Exception as error:
        raise TypeError(f"The tool {tool.__name__} can't be described to the model: {error}") from None
