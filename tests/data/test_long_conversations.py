"""Conversations of many turns: what they cost, and that windows train what whole renderings do."""

import pytest
from jinja2.sandbox import SandboxedEnvironment

from instep.data.chat import loss_mask, word_cache
from instep.data.chat.template import ChatTemplate
from instep.errors import InputError
from tests.data import publishers
from tests.data import templates as t
from tests.data.kit import assistant, system, user
from tests.data.template_sweep import TOOLS, call, result, trained

NUMBERING = t.PHI.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}")
AGEING = t.PHI.replace("{{ m.content }}", "{{ m.content }}{{ ' (old)' if loop.revindex > 40 }}")


def chat(turns):
    return [(assistant if number % 2 else user)(f"{number:04}") for number in range(turns)]


def agent_log(turns, calls_a_question=10**6, **more):
    log = [system("Be brief."), user("Tide?")]
    for number in range(turns // 2 - 2):
        if number % calls_a_question == calls_a_question - 1:
            log += [assistant(f"Said{number}", **more), user("And?")]
        else:
            log += [assistant("", tool_calls=[call(1000 + number)], **more), result(1000 + number)]
    return [*log, assistant("Done", **more)]


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that templates write, and those that are split for the tokenizer."""
    counts = {"rendered": 0, "tokenised": 0}
    render, pieces = ChatTemplate.render, word_cache.WordCacheEncoder._pieces

    def counted_render(*arguments, **options):
        text = render(*arguments, **options)
        counts["rendered"] += len(text)
        return text

    def counted_pieces(encoder, text):
        counts["tokenised"] += len(text)
        return pieces(encoder, text)

    monkeypatch.setattr(ChatTemplate, "render", counted_render)
    monkeypatch.setattr(word_cache.WordCacheEncoder, "_pieces", counted_pieces)
    return counts


@pytest.mark.parametrize(
    ("template", "conversation", "train_on", "sequences"),
    [
        (t.QWEN_2, chat, "assistant", 1),
        (t.QWEN_2, agent_log, "assistant", 1),
        (t.QWEN_2, agent_log, "everything", 1),
        (t.QWEN_3, chat, "assistant", 1000),
    ],
    ids=["chat", "agent", "everything", "rewritten"],
)
def test_ten_times_the_turns_are_at_most_fifteen_times_the_work(run, work, template, conversation, train_on, sequences):
    run([conversation(200)], template, max_length=10**6, train_on=train_on)
    few = dict(work)
    done = run([conversation(2000)], template, max_length=10**6, train_on=train_on)
    assert len(done.rows[0]) == sequences and "Cut" not in done.notices
    assert all(0 < work[kind] - few[kind] <= 15 * few[kind] for kind in few)


def test_a_template_that_searches_all_turns_for_each_turn_stops_at_what_it_finds(tmp_path, monkeypatch):
    template, steps = publishers.run("gemma4_v5", chat(2), tmp_path).tokenizer.template, []
    look_up = SandboxedEnvironment.getattr
    monkeypatch.setattr(SandboxedEnvironment, "getattr", lambda *arguments: steps.append(1) or look_up(*arguments))
    text = template.render(agent_log(40, calls_a_question=3))
    few = len(steps)
    template.render(agent_log(400, calls_a_question=3))
    assert 0 < len(steps) - few <= 15 * few
    assert text == publishers.reference("gemma4_v5").apply_chat_template(agent_log(40, 3), tokenize=False)


def test_a_loop_that_tests_each_item_runs_to_its_end(run):
    named = "{% for m in messages %}{% if m.name %}{{ m.name }}{% endif %}{% endfor %}" + t.PHI
    assert run([[user("a"), user("b") | {"name": "Ann"}, assistant("c")]], named).texts()[0].startswith("Ann")


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm5"])
def test_each_reply_of_a_long_log_follows_its_inference_prompt(name, tmp_path):
    turns = agent_log(56, calls_a_question=11, reasoning_content="Hm")
    sequences, _ = trained(name, {"messages": turns, "tools": TOOLS}, tmp_path)
    render = publishers.reference(name).apply_chat_template
    assert [text[:start] for text, spans in sequences for start, _ in spans] == [
        render(turns[:index], tools=TOOLS, add_generation_prompt=True, tokenize=False)
        for index, turn in enumerate(turns)
        if turn["role"] == "assistant"
    ]


@pytest.mark.parametrize("template", [t.MISTRAL, NUMBERING, AGEING], ids=["moving", "numbering", "ageing"])
def test_a_template_that_changes_distant_turns_gets_the_right_prompts(run, template):
    turns = [system("Be brief."), *chat(90)]
    done = run([turns], template, max_length=10**6)
    render = done.tokenizer.tokenizer.apply_chat_template
    found = [
        one.ids[:start].tolist()
        for one in done.rows[0]
        for start in range(1, len(one.ids))
        if one.weights[start] > one.weights[start - 1]
    ]
    assert found == [render(turns[:index], add_generation_prompt=True, return_dict=False) for index in range(2, 91, 2)]


def test_no_result_of_a_long_log_is_trained_with_everything_else(run):
    turns = [turn | {"content": "Tide?"} if turn["role"] == "tool" else turn for turn in agent_log(60)]
    done = run([turns], t.QWEN_2, max_length=10**6, train_on="everything")
    assert done.trained() == [done.texts()[0].removeprefix("<|im_start|>").replace(">Tide?<", ">\0<").split("\0")]


def test_a_reply_after_one_that_is_cut_is_kept_if_it_fits(run):
    turns = chat(40)
    turns[31] |= {"reasoning_content": "x" * 2000}
    done = run([turns], t.QWEN_3, max_length=1500)
    assert len(done.rows[0]) == 20 and done.trained()[-1] == ["<think></think>\n0039<|im_end|>"]


def test_rows_past_the_limits_are_refused_before_much_is_rendered(run, work, monkeypatch):
    with pytest.raises(InputError, match=r"10,002 turns, and at most 10,000"):
        run([chat(10_002)], t.QWEN_2)
    with pytest.raises(InputError, match=r"turns far from it.*limit is 1,000 turns"):
        run([chat(2000)], NUMBERING, max_length=10**6)
    assert work["rendered"] < 100_000
    monkeypatch.setattr(loss_mask, "MAX_SPLIT_CHARACTERS", 50_000)
    with pytest.raises(InputError, match=r"a sequence of its own.*limit of 50,000 characters"):
        run([chat(400)], t.QWEN_3, max_length=10**6)
