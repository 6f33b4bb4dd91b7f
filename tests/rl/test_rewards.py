"""Rewards, tools and failures, in real sandbox processes, with scripted replies in place of a model."""

import asyncio
import contextlib
import functools
import json
import math
import os
import random
import re
import subprocess
import time

import pytest

from tests.rl import templates
from trialhead import rl
from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._envs.task import make_task
from trialhead.rl._episodes import dry_run, metrics
from trialhead.rl._episodes.batch import EpisodeBatch
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._episodes.failures import settle
from trialhead.rl._records import Episode, Group
from trialhead.rl._rows import read_rows

ROWS = [{"prompt": "1=", "answer": "1"}, {"prompt": "2=", "answer": "2", "hard": True}]
CHAT_ROWS = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]


def spec_and_chat(rows, **settings):
    spec = rl.RLTrainer("any", rows, **settings)._spec
    tokenizer = templates.tokenizer_of("bpe")
    tokenizer.chat_template = templates.TEMPLATES["qwen3"]
    return spec, Chat(tokenizer, tools=spec.task.tools)


def play(replies=("1", "2", "3"), rows=ROWS, on_turn=None, **settings):
    """Each group gets the same replies. A list is an episode's turns."""
    spec, chat = spec_and_chat(rows, **settings)
    scripts = [[reply] if isinstance(reply, str) else list(reply) for _ in rows for reply in replies]
    with contextlib.closing(SandboxPool(spec.task, spec.sandbox)) as pool:
        batch = EpisodeBatch(
            spec, chat, pool, 9999, [(n, n) for n in range(len(rows))], len(replies), False, 7
        )
        while not batch.finished:
            for turn in batch.turns(wait=True):
                if on_turn:
                    on_turn(turn, chat.decode(turn.tokens))
                tokens = list(chat.encode(scripts[turn.episode].pop(0) + "<|im_end|>"))
                batch.reply(turn, rl.Completion(tokens, [-1.0] * len(tokens), False))
    settle(groups := batch.groups, spec.task)
    return groups


def each(groups, field="reward"):
    return [[getattr(it, field) for it in sorted(group.played, key=lambda it: it.sample)] for group in groups]


def is_right(completion, row):
    return completion == row["answer"]


def test_named_rewards_are_weighed_and_logged_apart():
    def if_hard(completion, row):
        return 1 if row.get("hard") else None

    rewards = {
        "right": is_right,
        "hard": rl.Reward(if_hard, -0.25),
        "size": rl.Reward(lambda c, row: int(c), 0),
    }
    groups = play(reward=rewards)
    assert each(groups) == [[1, 0, 0], [-0.25, 0.75, -0.25]]
    measured = metrics.of_rollouts(groups)
    assert [measured[f"rewards/{name}"] for name in rewards] == [1 / 3, 1, 2]
    assert metrics.of_evaluation(groups, read_rows(ROWS, ""), 3)["eval_rewards/right"] == 1 / 3


@pytest.mark.parametrize("rows", [ROWS, CHAT_ROWS], ids=["text", "messages"])
def test_a_function_of_lists_is_called_as_trl_calls_it(rows):
    def spy(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
        seen = (
            prompts,
            completions,
            completion_ids,
            trainer_state.global_step,
            trainer_state.max_steps,
            columns,
        )
        log_extra("seen", [repr((*seen[:-1], sorted(columns.items())))] * len(prompts))
        log_metric("count", len(prompts))
        return [1.0, None]

    groups = play(["1", "2"], rows, reward=spy)
    texts = ["1", "2"] if rows is ROWS else [[{"role": "assistant", "content": text}] for text in "12"]
    ids = [templates.tokenizer_of("bpe").convert_tokens_to_ids([text, "<|im_end|>"]) for text in "12"]
    columns = [("answer", ["1", "1"]), ("hard", [None, None])]
    assert groups[0].episodes[0].extra["seen"] == repr(([rows[0]["prompt"]] * 2, texts, ids, 7, 100, columns))
    measured = metrics.of_rollouts(groups)
    assert (measured["reward"], measured["failed_episodes"], measured["logged/count"]) == (0.5, 2, 2)


@pytest.mark.parametrize(("on_failure", "trained"), [("lowest", [1, -1, -1]), ("skip", [1, -1])])
def test_a_reply_that_no_reward_scores_is_no_better_than_a_wrong_one(on_failure, trained):
    reward = {"parsed": lambda text, row: {"1": 1, "2": -1}.get(text), "size": rl.Reward(lambda *_: 1, 0)}
    (group,) = play(["1", "2", "x"], ROWS[:1], reward=reward, on_failure=on_failure)
    assert [episode.reward for episode in group.episodes] == trained
    assert "dataset[0]: every weighted reward returned None" in group.played[2].failure

    task = make_task(rows := read_rows(ROWS, ""), reward, on_failure=on_failure)
    settle([group], task, evaluating=True)
    measured = metrics.of_evaluation([group], rows, 3)
    assert measured["eval_reward"] == measured["eval_rewards/parsed"] == -1 / 3


def test_trls_own_rewards_work_unchanged():
    from trl import rewards as theirs

    functions = [
        theirs.think_format_reward,
        theirs.get_soft_overlong_punishment(max_completion_len=12, soft_punish_cache=10),
        theirs.get_repetition_penalty_reward(ngram_size=1),
    ]
    replies = ["<think>a</think>b", "b b b b b b b"]
    ids = [
        templates.tokenizer_of("bpe").encode(f"{text}<|im_end|>", add_special_tokens=False)
        for text in replies
    ]
    given = {
        "completions": [[{"role": "assistant", "content": text}] for text in replies],
        "completion_ids": ids,
    }
    expected = [sum(values) for values in zip(*(function(**given) for function in functions), strict=True)]
    groups = play(replies, CHAT_ROWS[:1], reward=functions)
    assert each(groups) == [pytest.approx(expected)] and expected[0] > 0 > expected[1]
    assert metrics.of_rollouts(groups)["rewards/think_format_reward"] == 0.5


def test_a_function_of_lists_gets_a_group_or_the_batch():
    def count(completions):
        return [len(completions)] * len(completions)

    assert each(play(reward=[count, rl.Reward(count, 10, over="batch")])) == [[63] * 3] * 2


@pytest.mark.parametrize(
    ("function", "over"),
    [
        (lambda completion, row: 0, "reply"),
        (lambda text, example, **kwargs: 0, "reply"),
        (lambda completions, row: 0, "reply"),
        (lambda *arguments, **keywords: 0, "reply"),
        (lambda completions, answer, **kwargs: 0, "group"),
        (lambda prompts, completions: 0, "group"),
        (lambda completion_ids, **kwargs: 0, "group"),
        (lambda **kwargs: 0, "group"),
        (functools.partial(lambda completions, scale, **kwargs: 0, scale=2), "group"),
    ],
)
def test_a_signature_tells_one_reply_from_lists(function, over):
    assert make_task(read_rows(ROWS, ""), function).scorers[0].over == over


def search(query: str): ...


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"reward": lambda completions, answr, **kwargs: 0}, "no column 'answr'"),
        ({"reward": {"a": 1}}, "reward['a'] is 1"),
        ({"reward": {"a": rl.Reward(is_right, 0)}}, "nothing would be learnt"),
        ({"reward": rl.Reward(is_right, over="batch")}, "which is one reply"),
        ({"tools": search}, "Give a list of functions"),
        ({"tools": [is_right]}, "`completion: str`"),
        ({"tools": [search, search]}, "two functions named 'search'"),
        ({"tools": [search], "max_turns": 1}, "never see a tool's result"),
        ({"tools": [search], "dataset": ROWS}, "dataset[0]: the prompt is text"),
        ({"chat_template_kwargs": {"tokenize": True}}, "has 'tokenize'"),
        ({"on_failure": "ignore"}, "on_failure is 'ignore'"),
    ],
)
def test_a_bad_task_is_refused_at_once(settings, problem):
    with pytest.raises((TypeError, ValueError), match=re.escape(problem)):
        rl.RLTrainer("any", **{"dataset": CHAT_ROWS, "reward": is_right} | settings)


@pytest.mark.parametrize("returned", [1.0, [1.0], "123", [1, 2, math.inf]])
def test_a_bad_list_of_rewards_ends_the_run(returned):
    with pytest.raises(rl.RowError, match=r"dataset\[0\]: .*(one value for each|finite number)"):
        play(reward=lambda completions: returned)


def test_async_rewards_wait_together_in_one_process():
    arrived = []

    async def judge(completion, row):
        arrived.append(completion)
        while len(arrived) < 6:
            await asyncio.sleep(0)
        return int(completion)

    async def of_lists(completions, **kwargs):
        return [10] * len(completions)

    def runs_its_own_loop(completion, row):
        return asyncio.run(asyncio.sleep(0, 100))

    assert each(play(reward=[judge, of_lists, runs_its_own_loop])) == [[111, 112, 113]] * 2


@pytest.mark.parametrize("fault", ["raises", "exits", "waits"])
def test_an_async_reward_that_fails_costs_only_its_episode(fault):
    async def judge(completion, row):
        if completion == "2" and fault == "waits":
            await asyncio.Event().wait()
        elif completion == "2":
            os._exit(3) if fault == "exits" else int("two")
        await asyncio.sleep(0)
        return 1

    groups = play(rows=ROWS[:1], reward=judge, sandbox=rl.Sandbox(timeout_s=3 if fault == "waits" else 60))
    assert each(groups) == [[1, 0, 1]]
    told = {"raises": "raised ValueError", "exits": "exit code 3", "waits": "timeout_s=3"}[fault]
    assert told in each(groups, "failure")[0][1]


def test_a_reply_that_breaks_a_function_of_lists_fails_alone():
    def above_the_least(completions):
        numbers = [int(text) for text in completions]
        return [1 + number - min(numbers) for number in numbers]

    groups = play(["5", "five", "7"], reward=above_the_least)
    assert each(groups) == [[1, 0, 3]] * 2
    assert [bool(failure) for failure in each(groups, "failure")[0]] == [False, True, False]


def test_a_function_of_lists_may_keep_a_grader_but_not_pile_them_up():
    graders = []

    def reward(completions, prompts):
        if prompts[0] != "keep=":
            graders.append(subprocess.Popen(["sleep", "1000"]))
        return [len(graders)] * len(completions)

    groups = play(["1"], [{"prompt": text} for text in ("a=", "keep=", "b=", "keep=")], reward=reward)
    assert each(groups) == [[1], [1], [2], [0]]
    assert [len(group.notices) for group in groups] == [0, 0, 1, 0]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_tools_run_apart_from_the_worker_and_their_errors_go_to_the_model():
    worker, contexts = os.getpid(), {}

    def divide(a: int, b: int) -> float:
        """Divides."""
        assert os.getpid() != worker
        return a / b

    async def weather(city: str):
        """Looks outside."""
        return {"city": city, "rain": True} if city else os._exit(1)

    def of_lists(completions, log_extra):
        log_extra("roles", [" ".join(message["role"] for message in each) for each in completions])
        return [0] * len(completions)

    replies = [
        [call("divide", a=1, b=4) + "\n" + call("weather", city="Åre"), "1"],
        [call("divide", a=1, b=0), call("divide", a=1), call("guess"), "1"],
        [call("divide", a=1, b=1)] * 4,
        ['<tool_call>{"name": "divide"'],
        [call("weather", city="")],
    ]
    settings = {"tools": [divide, weather], "reward": [is_right, of_lists], "max_turns": 4}
    groups = play(
        replies, CHAT_ROWS[:1], lambda turn, text: contexts.update({turn.episode: text}), **settings
    )
    results = {n: re.findall(r"<tool_response>\n(.*)\n", text) for n, text in contexts.items()}
    assert results[0] == ["0.25", '{"city": "Åre", "rain": true}']
    assert [re.search("ZeroDivision|missing 1|no tool", text)[0] for text in results[1]] == [
        *("ZeroDivision", "missing 1", "no tool")
    ]
    assert (each(groups), each(groups, "turns")) == ([[1, 1, 0, 0, 0]], [[2, 4, 4, 1, 1]])
    counts = [(it["tool_calls"], it["tool_errors"]) for it in each(groups, "metrics")[0]]
    assert counts == [(2, 0), (3, 3), (3, 0), (0, 0), (0, 0)]
    assert groups[0].episodes[0].extra["roles"] == "assistant tool tool assistant"
    assert "the tool weather crashed" in groups[0].episodes[4].failure


def test_a_slow_tool_holds_up_no_other_episode(tmp_path):
    def wait(for_others: bool):
        while for_others and not (tmp_path / "done").exists():
            time.sleep(0.01)

    def on_turn(turn, text):
        if turn.episode == 1 and turn.is_last:
            (tmp_path / "done").touch()

    replies = [[call("wait", for_others=True), "1"], [call("wait", for_others=False)] * 2 + ["1"]]
    assert each(play(replies, CHAT_ROWS[:1], on_turn, tools=[wait], reward=is_right, max_turns=3)) == [[1, 1]]


def test_more_environments_than_processes_take_turns():
    class Counting:
        def __init__(self, env_config, extras):
            self.steps = 0

        async def step(self, action):
            self.steps += 1
            return {"reward": int(action) * self.steps, "done": False}

    groups = play([["1", "2"], ["x"], ["3", "4"]], env=Counting, max_turns=2, sandbox=rl.Sandbox(processes=2))
    assert each(groups) == [[5, 0, 11]] * 2


def random_groups(rng):
    low = rng.choice([-5, 0, 3])

    def episode():
        failure = "broke" if rng.random() < 0.4 else None
        score = {} if failure else {"rewards/a": rng.uniform(low, low + 2)}
        reward = rng.choice([0.0, -9.0, 9.0]) if failure else score["rewards/a"]  # What it had by then.
        return Episode((1,), [2], [0], [-1.0], reward, turns=1, metrics=score, failure=failure)

    return [Group(0, 0, [episode() for _ in range(3)]) for _ in range(3)]


@pytest.mark.parametrize("evaluating", [False, True])
def test_a_failure_never_looks_better_than_any_reply(evaluating):
    task = make_task(read_rows(ROWS, ""), {"a": is_right}, on_failure="skip" if evaluating else "lowest")
    for seed in range(200):
        settle(groups := random_groups(random.Random(seed)), task, evaluating)
        episodes = metrics.episodes_of(groups)
        worst = min(episode.reward for episode in episodes if not episode.failure)
        for episode in filter(lambda episode: episode.failure, episodes):
            assert max(episode.reward, episode.metrics["rewards/a"]) <= min(worst, 0)
        for group in groups:
            assert len(group.episodes) == (0 if all(episode.failure for episode in group.played) else 3)


@pytest.mark.parametrize(("on_failure", "trained"), [("skip", [1, 3]), (-2, [1, -2, 3])])
def test_a_failure_can_be_left_out_or_priced(on_failure, trained):
    (group,) = play(["1", "x", "3"], ROWS[:1], reward=lambda text, row: int(text), on_failure=on_failure)
    assert [episode.reward for episode in group.episodes] == trained


def test_a_dry_run_tells_what_the_template_and_the_rewards_do():
    spec, chat = spec_and_chat(CHAT_ROWS, reward={"number": lambda text, row: int(text)})
    assert "After a reply, a message from 'tool' is shown." in dry_run.try_template(spec, chat)
    empty, number, _ = dry_run.try_rewards(spec, chat, 9999)
    assert "the reward 'number' raised ValueError" in empty and "earns 42 (rewards/number=42)" in number
