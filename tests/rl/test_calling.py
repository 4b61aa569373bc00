"""How reward functions are called: those written for TRL, and those that take (prompts, replies, rows)."""

import math

import pytest

from instep import InputError
from instep.rl.rewards.calling import Completion
from tests.data.kit import assistant, user
from tests.rl.kit import scored

ROWS = [{"prompt": "Q", "answer": "7"}]
BY_NAME = "[float(c == a) for c, a in zip(completions, answer)]"
FROM_KWARGS = "[float(c == a) for c, a in zip(kwargs['completions'], kwargs['answer'])]"
DECORATOR = "def wrap(g):\n    return lambda *args, **kwargs: g(*args, **kwargs)\n"


def assert_totals(found, expected):
    assert not isinstance(found, Exception), found
    assert found.total.tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "source",
    [
        f"def f(prompts, completions, answer, **kwargs): return {BY_NAME}",
        f"def f(answer, completions): return {BY_NAME}",
        f"def f(prompts, completions, answer=None, scale=1, **kwargs): return {BY_NAME}",
        f"async def f(*, completions, answer, **kwargs): return {BY_NAME}",
        f"def f(**kwargs): return {FROM_KWARGS}",
        f"class F:\n    async def __call__(self, prompts, **kwargs): return {FROM_KWARGS}\nf = F()",
        f"import functools\ndef g(k, completions, answer, n, **_): return {BY_NAME}\nf = functools.partial(g, 1, n=2)",
        f"{DECORATOR}@wrap\ndef f(prompts, completions, answer, **kwargs): return {BY_NAME}",
        "def f(prompts, completions, trainer_state): return [trainer_state.max_steps, trainer_state.global_step]",
    ],
)
def test_a_function_for_trl_is_called_by_name(score, source):
    assert_totals(score(source, [["7", "8"]], rows=ROWS), [1, 0])


@pytest.mark.parametrize(
    "header",
    [
        "def f(prompts, replies, rows):\n    a, b, c = prompts, replies, rows",
        "def f(rows, prompts, replies, scale=1):\n    a, b, c = prompts, replies, rows",
        "def f(a, b, c):",
        "def f(prompt, answer, c, **kwargs):\n    a, b = prompt, answer",
        "def f(prompts, completions, c):\n    a, b = prompts, completions",
        "def f(prompts, completions, rows, **kwargs):\n    a, b, c = prompts, completions, rows",
        "def f(*lists):\n    a, b, c = lists",
        "def f(**kwargs):\n    a, b, c = kwargs['prompts'], kwargs['replies'], kwargs['rows']",
        f"{DECORATOR}@wrap\ndef f(prompts, replies, rows):\n    a, b, c = prompts, replies, rows",
    ],
)
def test_three_lists_keep_their_meaning_and_none_still_skips_the_reply(score, tmp_path, header):
    source = f"{header}\n    assert (a, b, c[1]['answer']) == (['Q', 'Q'], ['7', '8'], '7')\n    return [2, None]"
    rows, reward = [{"prompt": [user("Q")], "answer": "7"}], (f"{tmp_path / 'mine.py'}:f", "exact")
    assert_totals(score(source, [["7", "8"]], rows=rows, reward=reward), [3, math.nan])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(prompts, completions, answer): ...", "by name or by position"),
        ("def f(completions, prompts, data): ...", "by name or by position"),
        ("def f(**kwargs): kwargs.get('completions', kwargs.get('replies'))", "mentions both"),
        ("def f(prompts, completions, answers, **kwargs): ...", "supplies answers by name. Did you mean answer?"),
        ("def f(completions, /): ...", "supplies completions by name"),
    ],
)
def test_a_signature_in_doubt_is_refused_before_any_call(score, source, words):
    error = score(source, [], rows=ROWS)
    assert isinstance(error, InputError) and words in str(error)


def test_whole_rows_under_the_name_of_a_column_are_pointed_out(ranks):
    _, said = ranks(1).run(scored, {"reward": lambda prompts, texts, answer: [1]}, [["7"]], ROWS)[0]
    assert "so answer gets whole rows" in said[0]


def test_prompts_and_completions_have_trls_form_and_every_column_is_a_list(score):
    turns = [{"role": "system", "content": "S"}, user("Q")]
    rows = [
        {"prompt": "Q", "level": 1},
        {"prompt": turns},
        {"conversations": [{"from": "human", "value": "Q"}]},
        {"question": "Q", "system": "S"},
        {"prompt": "never sampled", "rare": True},
    ]
    source = """def f(prompts, completions, completion_ids, level, log_extra, **kwargs):
    log_extra("got", [prompts[0], completions[0], completion_ids[0], level[0], kwargs["rare"]])
    assert "prompt" not in kwargs and "rows" not in kwargs
    return [0]"""
    found = score(source, [[Completion("<|x|>A", [5, 6, 0], "A")]] * 4, 2, rows=rows)
    assert [found.extras[place]["got"] for place in range(4)] == [
        ["Q", "A", [5, 6, 0], 1, [None]],
        [turns, [assistant("A")], [5, 6, 0], None, [None]],
        [[user("Q")], [assistant("A")], [5, 6, 0], None, [None]],
        ["Q", "A", [5, 6, 0], None, [None]],
    ]


def test_a_column_named_rows_and_a_transcript_are_passed_as_they_are(score):
    rows = [{"prompt": "Q", "rows": 3}, {"prompt": "Human: A\n\nAssistant: B\n\nHuman: C\n\nAssistant:"}]
    source = "def f(prompts, completions, rows, **_): return [rows[0] or prompts[0].count('Human')]"
    assert_totals(score(source, [["A"]] * 2, rows=rows), [3, 2])


def test_none_means_that_a_reward_does_not_apply_but_a_time_out_or_infinity_skips_the_reply(score):
    def sums(completions, task, **_):
        return [1 if name in ("sums", "slow", "wild") else None for name in task]

    def code(completions, task, **_):
        while task == ["slow"]:
            pass
        return [{"code": 3, "wild": math.inf}.get(name) for name in task]

    rows = [{"prompt": "Q", "task": task} for task in ("sums", "code", "neither", "slow", "wild")]
    found = score("", [["A"]] * 5, 2, rows=rows, reward=(sums, code), reward_weights=(1, 2), reward_timeout=1.0)
    assert_totals(found, [1, 6, math.nan, math.nan, math.nan])


def test_an_async_function_keeps_its_event_loop(score):
    source = """import asyncio
loops = set()
async def f(completions):
    loops.add(asyncio.get_running_loop())
    return [len(loops)]"""
    assert_totals(score(source, [["a"], ["b"]]), [1, 1])


def test_trls_own_rewards_give_what_they_give_when_called_as_trl_calls_them(score, tmp_path):
    from trl import rewards

    functions = [
        rewards.think_format_reward,
        rewards.get_repetition_penalty_reward(2),
        rewards.get_soft_overlong_punishment(6, 4),
    ]
    texts, ids = ["<think>\nso\n</think>\\boxed{\\frac{1}{2}}", "\\boxed{2}"], [[1, 2, 1, 2, 1], [3, 4, 5]]
    given = {"prompts": [[user("Q")]] * 2, "completions": [[assistant(t)] for t in texts], "completion_ids": ids}
    expected = [sum(values) for values in zip(*(function(**given) for function in functions), strict=True)]
    assert expected == [1 - 0.5 - 0.75, -0.25]

    rows = [{"prompt": [user("Q")], "solution": solution} for solution in ("$0.5$", "no formula")]
    source, accuracy = "from trl.rewards import accuracy_reward", f"{tmp_path / 'mine.py'}:accuracy_reward"
    found = score(source, [list(map(Completion, texts, ids))] * 2, rows=rows, reward=(*functions, accuracy))
    assert_totals(found, [expected[0] + 1, expected[1], *expected])
    assert found.extras[0]["solution"] == ["$0.5$"] * 2
