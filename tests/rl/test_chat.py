"""Each turn's context against the tokens of the whole conversation, under the real templates in TRL."""

import contextlib
import json
import random
import re

import pytest
from jinja2 import TemplateError

from tests.rl.templates import TEMPLATES, tokenizer_of
from trialhead.rl._episodes.chat import Chat, Conversation, ReplyRefused

QUESTION = [{"role": "user", "content": "What is 2 + 2?"}]
AFTER_CALLS = ["<|call|>", "<|observation|>", "<|tool_response>"]  # Models declare these as end tokens.


class Model:
    """Says what its template would have written, and knows what a server would send it next."""

    def __init__(self, template, kind="bpe", tools=(), **arguments):
        self.tokenizer = tokenizer_of(kind)
        self.tokenizer.chat_template = TEMPLATES.get(template, template)
        declared = self.tokenizer.convert_tokens_to_ids(AFTER_CALLS)
        self.chat = Chat(self.tokenizer, declared, {tool.__name__: tool for tool in tools}, arguments)
        self.arguments = {"tools": list(tools) or None, **arguments}
        self.conversation = Conversation(self.chat, QUESTION, self.chat.opening(QUESTION))

    def text(self, messages, for_reply=True):
        options = {"add_generation_prompt": for_reply, "tokenize": False, **self.arguments}
        return self.tokenizer.apply_chat_template(messages, **options)

    def deployed(self, messages):
        options = {"add_generation_prompt": True, "return_dict": False, **self.arguments}
        return tuple(self.tokenizer.apply_chat_template(messages, **options))

    def tokens(self, text):
        """As they would be after the context, and up to the first end token."""
        for before in (self.conversation.context.text, "<s>"):  # The first may merge with the text.
            start, whole = (
                self.tokenizer.encode(it, add_special_tokens=False) for it in (before, f"{before}{text}</s>")
            )
            if whole[: len(start)] == start:
                break
        tokens = whole[len(start) :]
        return tokens[: next(at for at, token in enumerate(tokens) if token in self.chat.end_tokens) + 1]

    def writes(self, history, message):
        """None where the template writes a finished turn otherwise than it begins one."""
        before, after = self.text(history), self.text([*history, message], for_reply=False)
        return self.tokens(after.removeprefix(before)) if after.startswith(before) else None


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def test_there_are_dozens_of_templates():
    assert len(TEMPLATES) > 50


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_turn_is_what_a_deployed_model_sees(name):
    of_its_time = name.startswith(("mistral_7b", "mistral_v", "phi3", "tinyllama", "smollm2"))
    for kind in ("bpe", "sentencepiece", *["legacy sentencepiece"] * of_its_time):
        model, history = Model(name, kind), list(QUESTION)
        assert model.conversation.context.tokens == model.deployed(history)
        for role, cut_off in (("user", False), ("tool", False), ("user", True), ("system", False)):
            answer = said("assistant", "It is 4.")
            reply = model.writes(history, answer) or model.tokens("It is 4.")
            assert "4" in model.chat.text(reply), "An end token came too early"
            model.conversation.observe(reply[:-1] if cut_off else reply, [said(role, f"Try again, {role}.")])
            shown_as = "user" if role in model.conversation.recast_roles else role
            history += [answer, said(shown_as, f"Try again, {role}.")]
            assert model.conversation.context.tokens == model.deployed(history), (kind, role)
            assert f"Try again, {role}." in model.tokenizer.decode(model.conversation.context.tokens)


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if re.search(r"reasoning_content|\.thinking", TEMPLATES[name])]
)
def test_earlier_thinking_is_kept_or_stripped_as_the_template_says(name):
    model = Model(name, enable_thinking=True)
    answer = said(
        "assistant", "It is 4.", **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Hm, two.")
    )
    reply = model.writes(QUESTION, answer) or model.tokens("Hm, two.</think>It is 4.")
    model.conversation.observe(reply, [said("user", "Sure?")])
    assert model.conversation.context.tokens == model.deployed([*QUESTION, answer, said("user", "Sure?")])


def look_up(word: str, count: int, exact: bool = False, among: list[str] | None = None) -> str:
    """Finds a word.

    Args:
        word: What to find.
        count: How many.
        exact: Whether case counts.
        among: Where to look.
    """


NO_CALL_FORMAT = {"lfm2", "lfm2_v3"}  # They list the tools, and never write a call.


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_in_the_models_own_format_and_its_result_comes_back(name):
    model = Model(name, tools=[look_up])
    if "look_up" not in model.text(QUESTION) or name in NO_CALL_FORMAT:
        with pytest.raises(ValueError, match=r"doesn't (show tools|write a call)"):
            model.chat.template.check_tools()
        return
    model.chat.template.check_tools()
    history = list(QUESTION)
    for arguments in (
        {"count": 7, "word": "007"},
        {"among": ["a", "b"], "count": -1, "exact": True, "word": "é, {x}"},
    ):
        function = {"name": "look_up", "arguments": arguments}
        entry = {"id": f"c{len(history):04}0000", "type": "function", "function": function}
        call = said("assistant", "", tool_calls=[entry])
        if name.startswith("smollm3"):  # Its system prompt gives the format, and calls stay in the content.
            call = said("assistant", f"<tool_call>\n{json.dumps(function)}\n</tool_call>")
        reply = model.writes(history, call)
        if reply is None:  # The prompt has opened the thinking, which a finished turn leaves out.
            finished = model.text([*history, call], for_reply=False)
            start = list(re.finditer(r"<\|?tool_call(_start\|)?>", finished))[-1].start()
            reply = model.tokens(
                "</think>" * model.text(history).rstrip().endswith("<think>") + finished[start:]
            )
        assert [each["function"] for each in model.conversation.message(reply)["tool_calls"]] == [function]
        model.conversation.observe(reply, [said("tool", "Found 90817.")])
        history += [call, said("tool", "Found 90817.", name="look_up", tool_call_id=entry["id"])]
        assert model.conversation.context.text == model.text(history)
        assert model.conversation.context.tokens == model.deployed(history)
        assert model.conversation.context.text.count("Found 90817.") == len(history) // 2


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_coder", "gemma4", "gptoss", "lfm2_2_5", "llama3_1", "mistral_nemo"]
)
def test_no_mangled_call_is_an_error_of_the_run(name):
    model, rng = Model(name, tools=[look_up]), random.Random(name)
    function = {"name": "look_up", "arguments": {"count": 7, "word": "x"}}
    call = said("assistant", "", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}])
    sound, opening, parsed = model.writes(QUESTION, call), model.conversation.context, 0
    for _ in range(60):
        reply = list(sound)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(reply))
            reply[at : at + rng.randint(0, 1)] = rng.choices([*sound[:-1], *range(300)], k=rng.randint(0, 2))
        conversation = Conversation(model.chat, QUESTION, opening)
        calls = conversation.message(reply).get("tool_calls", [])
        parsed += bool(calls)
        with contextlib.suppress(ReplyRefused):
            conversation.observe(reply, [said("tool", "90817")] * len(calls) or [said("user", "90817")])
            assert "90817" in conversation.context.text
    assert 0 < parsed < 60


def test_calls_are_read_after_thinking_and_text_and_several_at_once():
    model = Model("qwen3", tools=[look_up])
    one = '<tool_call>\n{"name": "look_up", "arguments": {"word": "%s"}}\n</tool_call>'
    text = f"<think>\nOr {one % 'no'}?\n</think>\n\nLet me see.\n{one % 'a'}\n{one % 'b'}<|im_end|>"
    message = model.conversation.message(reply := model.tokens(text))
    assert [call["function"]["arguments"]["word"] for call in message["tool_calls"]] == ["a", "b"]
    assert message["content"] == "Let me see."
    before = (*model.conversation.context.tokens, *reply)
    model.conversation.observe(reply, [said("tool", "1"), said("tool", "2")])
    assert model.conversation.context.tokens[: len(before)] == before  # Qwen3 keeps thinking between calls.


def test_a_format_that_the_tokenizer_declares_is_used(monkeypatch):
    model = Model("lfm2_v3", tools=[look_up])
    calls = {"open": "CALL", "close": "END", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    declared = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": fields}
    monkeypatch.setattr(model.tokenizer, "response_template", declared, raising=False)
    model.chat.template.check_tools()
    reply = model.tokens(text := 'CALL{"name": "look_up", "arguments": {"count": 1}}END')
    assert model.conversation.message(reply)["tool_calls"][0]["function"]["arguments"] == {"count": 1}
    model.conversation.observe(reply, [said("tool", "Found.")])
    assert text in model.conversation.context.text


def test_a_tool_is_described_as_transformers_would_and_needs_no_args_section():
    from transformers.utils import get_json_schema

    async def add(a: int, b: float = 1.0):
        """Adds two numbers."""

    first, second = Model("qwen3", tools=[look_up, add]).chat.template.tools
    assert first == get_json_schema(look_up)
    assert second["function"]["description"] == "Adds two numbers."
    assert second["function"]["parameters"]["required"] == ["a"]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        *[("qwen2_base", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("gemma3", "<end_of_turn>")],
        *[("phi3", "<|end|>"), ("phi4_mini", "<|end|>"), ("cohere2", "<|END_OF_TURN_TOKEN|>")],
        *[("gptoss", "<|return|>"), ("glm4_7", "<|user|>"), ("tinyllama", "</s>"), ("mistral", "</s>")],
    ],
)
def test_a_reply_ends_where_its_template_ends_a_turn(name, end):
    model = Model(name)
    assert {*model.tokenizer.convert_ids_to_tokens(model.chat.end_tokens)} == {end, "</s>", *AFTER_CALLS}
    assert Chat(model.tokenizer, has_messages=False).end_tokens == {model.tokenizer.eos_token_id}


def test_the_opening_of_the_next_turn_is_no_end_token():
    turn = "<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}<|eot_id|>"
    model = Model(
        "{% for m in messages %}" + turn + "{% endfor %}<|start_header_id|>assistant<|end_header_id|>"
    )
    assert {*model.tokenizer.convert_ids_to_tokens(model.chat.end_tokens)} == {
        "<|eot_id|>",
        "</s>",
        *AFTER_CALLS,
    }


def test_sampled_tokens_stay_though_the_tokenizer_would_spell_them_otherwise():
    model = Model("qwen2_5")
    reply = [*(model.tokens(letter)[0] for letter in "Sure"), *model.tokens("<|im_end|>")]
    assert len(reply) > len(model.tokens("Sure<|im_end|>"))
    before = (*model.conversation.context.tokens, *reply)
    model.conversation.observe(reply, [said("user", "Go on.")])
    assert model.conversation.context.tokens[: len(before)] == before
    whole = model.text([*QUESTION, said("assistant", "Sure"), said("user", "Go on.")])
    assert model.tokenizer.decode(model.conversation.context.tokens) == whole


def test_a_space_before_the_end_token_does_not_double_it():
    template = "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    model = Model(template + "{% else %} {{ m.content }} </s>{% endif %}{% endfor %}", "sentencepiece")
    model.conversation.observe(model.tokens(" It is 4. "), [said("user", "Sure?")])
    whole = [*QUESTION, said("assistant", "It is 4."), said("user", "Sure?")]
    assert model.conversation.context.tokens == model.deployed(whole)


def test_turns_alternate_where_the_template_demands_it():
    for observations, shown in (([], ""), ([said("user", "a"), said("tool", "b")], "a\n\nb")):
        model = Model("gemma3")
        model.conversation.observe(model.tokens("4<end_of_turn>"), observations)
        whole = [*QUESTION, said("assistant", "4"), said("user", shown)]
        assert model.conversation.context.tokens == model.deployed(whole)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_text_has_one_bos_and_goes_on_as_one_text(kind):
    chat = Model("qwen3", kind).chat
    assert [chat.opening(text).tokens.count(1) for text in ("It is", "<s>It is")] == [1, 1]
    conversation = Conversation(chat, "It", chat.opening("It"))
    conversation.observe(
        chat.opening("It is").tokens[len(conversation.context.tokens) :], [said("user", ".\n")]
    )
    assert list(conversation.context.tokens) == chat.tokenizer.encode("It is.\n")


def test_a_reward_sees_all_special_tokens_but_the_end_and_pad():
    model = Model("qwen3")
    assert model.chat.text(model.tokens("<think>a</think><unk><s>b<|im_end|>")) == "<think>a</think><s>b"


def test_template_arguments_reach_the_template_and_a_misspelt_one_is_found():
    model = Model("qwen3", enable_thinking=False, enable_thinkng=False)
    assert model.conversation.context.text.endswith("<think>\n\n</think>\n\n")
    assert model.chat.template.unused_arguments() == ["enable_thinkng"]


def test_a_prompt_that_would_lose_a_message_is_refused():
    with pytest.raises(TemplateError, match="leaves out the message from 'tool'"):
        Model("phi3").chat.opening([*QUESTION, said("assistant", "2"), said("tool", "2")])
