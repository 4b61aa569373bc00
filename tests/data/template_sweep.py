"""Rows of each kind on every publisher's chat template, held against transformers' own renderings.

`python -m tests.data.template_sweep` prints the counts. Given names, it tries only those templates.
"""

import json
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path

from instep.errors import InputError
from tests.data import publishers
from tests.data.kit import assistant, system, user

_PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Given0", "parameters": _PORT}}]


def call(number):
    function = {"name": "tide", "arguments": {"port": f"Said{number}"}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number, content=None):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call{number:05}", "content": content or f"Given{number}"}


# What the model is given is spelled GivenN, and what it should learn to write SaidN, or ThoughtN if it is reasoning.
ROWS = {
    "plain": [user("Given1"), assistant("Said1")],
    "system": [system("Given1"), user("Given2"), assistant("Said1")],
    "multi-turn": [turn for n in (1, 2, 3) for turn in (user(f"Given{n}"), assistant(f"Said{n}"))],
    "reasoning_content": [
        turn for n in (1, 2) for turn in (user(f"Given{n}"), assistant(f"Said{n}", reasoning_content=f"Thought{n}"))
    ],
    "reasoning in the reply": [user("Given1"), assistant("<think>\nThought1\n</think>\n\nSaid1")],
    "tool call": [user("Given1"), assistant("", tool_calls=[call(2)]), result(2), assistant("Said3")],
    "parallel calls": [
        user("Given1"),
        assistant("", tool_calls=[call(2), call(3)]),
        result(2),
        result(3),
        assistant("Said4"),
    ],
    "result as an object": [
        user("Given1"),
        assistant("", tool_calls=[call(2)]),
        result(2, {"high": "Given2"}),
        assistant("Said3"),
    ],
}
OUTCOMES = ("transformers' text", "as at inference", "with the argument named", "reasoning left out", "refused")
_WAY_OUT = re.compile(r"--chat-template|--template-args|--eos-token")
_REASONING_MARKS = re.compile(r"</?think>|<\|channel>thought|<channel\|>|\s")


def outcome(name, kind, folder, **arguments):
    """What becomes of one kind of row. Raises AssertionError if that is wrong."""
    turns = ROWS[kind]
    tools = TOOLS if any("tool_calls" in turn for turn in turns) else None
    try:
        sequences, notices = trained(name, {"messages": turns, "tools": tools}, folder, template_args=arguments)
    except InputError as error:
        assert _WAY_OUT.search(str(error)), f"the refusal names no way out: {error}"
        if named := re.search(r"--template-args (\w+)=(true|false)", str(error)):
            assert not arguments and outcome(name, kind, folder, **{named[1]: named[2] == "true"}) in OUTCOMES[:2]
            return "with the argument named"
        return "refused"

    render, source = _renderer(name, turns, tools, arguments), publishers.reference(name).chat_template
    replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    stretches = [(text[:start], text[start:end]) for text, spans in sequences for start, end in spans]
    assert len(stretches) == len(replies), f"{len(replies)} replies, but these are trained: {stretches}"
    found = set()
    for index, (prompt, reply) in zip(replies, stretches, strict=True):
        assert prompt == render(index, prompt=True), f"turn {index + 1} does not follow its inference prompt"
        ends = [stop for stop in publishers.stops(name) for _ in range(reply.count(stop))]
        assert len(ends) == 1 and reply.endswith(ends[0]), f"{reply!r} should end with its one end token"
        assert "Given" not in reply, f"{reply!r} holds part of a prompt or of a tool's result"
        words = re.findall(r"(?:Thought|Said)\d", json.dumps(turns[index], sort_keys=True))
        assert all(reply.count(word) == 1 for word in words if "Said" in word), f"{reply!r} lacks some of {words}"
        if any(word not in reply for word in words):
            assert "leaves out the reasoning" in notices, f"{reply!r} lacks its reasoning, and nothing says so"
            assert "think>" not in source, "the model would write its reasoning"
            found.add("reasoning left out")
        else:
            # In Gemma's own form, a turn with calls is finished only once it holds their results.
            holds_result = "tool_responses" in source and kind == "result as an object" and index == 1
            found.add(_compared(prompt, reply, ends[0], render(index + 1 + holds_result), source))
    whole = render(len(turns))
    if all(whole.startswith(prompt + reply) for prompt, reply in stretches) and found == {OUTCOMES[0]}:
        [(text, _)] = sequences
        assert text.removesuffix("<|user|>") == whole, "the template keeps history, but the text is not transformers'"
    return max(found, key=OUTCOMES.index)


def _compared(prompt, reply, end, finished, source):
    """Hold a trained reply against the conversation that ends with it, as transformers renders that."""
    # GLM's replies end with the marker of the next turn.
    finished += end if end in ("<|user|>", "<|observation|>") else ""
    if finished.startswith(prompt + reply):
        return "transformers' text"

    def bare(text):
        return _REASONING_MARKS.sub("", re.sub(r"Thought\d", "", text))

    assert bare(reply) in bare(finished), f"beyond its reasoning, {reply!r} is not what the template writes"
    turn = re.split(r"Given\d", prompt)[-1] + reply
    for opening, closing in (("<think>", "</think>"), ("<|channel>thought", "<channel|>")):
        if opening not in source and closing not in source:
            turn = re.sub(f"(?s){re.escape(opening)}.*{re.escape(closing)}", "", turn)  # To this model it is text.
        block = turn.partition(closing)[0].partition(opening)[2]
        assert turn.count(opening) <= turn.count(closing) <= 1, f"{turn!r} should hold one closed block of reasoning"
        assert "Said" not in block and (closing not in turn or ("Thought" in block) == ("Thought" in turn)), turn
    return "as at inference"


def _renderer(name, turns, tools, arguments):
    """Renders the first turns with transformers, in the first form of the row that the template writes sanely."""
    reference = publishers.reference(name)

    def render(form, count, prompt=False):
        return reference.apply_chat_template(
            form(turns[:count]), tools=tools, add_generation_prompt=prompt, tokenize=False, **arguments
        )

    forms = [list, _as_tool_responses, _results_as_text, _all_as_text, _in_parts, _system_in_question]
    forms.append(lambda turns: _in_parts(_system_in_question(turns)))
    wanted = set(re.findall(r"Given\d", json.dumps(turns)))
    for form in forms:
        try:
            text = render(form, len(turns) - 1, prompt=True)
        except Exception:
            continue
        if wanted <= set(re.findall(r"Given\d", text)) and not re.search(r"\{'(high|port)'", text):
            return lambda count, prompt=False: render(form, count, prompt)
    raise AssertionError("the row was trained, but transformers can't render it")


def _results_as_text(turns):
    return [t | {"content": json.dumps(t["content"])} if isinstance(t["content"], dict) else t for t in turns]


def _all_as_text(turns):
    turns = json.loads(json.dumps(_results_as_text(turns)))
    for function in (call["function"] for turn in turns for call in turn.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"])
    return turns


def _as_tool_responses(turns):
    if len(turns) < 3 or not isinstance(turns[2]["content"], dict):
        return turns
    responses = [{"name": "tide", "response": turns[2]["content"]}]
    return [turns[0], turns[1] | {"tool_responses": responses, "content": turns[3]["content"] if turns[3:] else ""}]


def _in_parts(turns):
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def _system_in_question(turns):
    return [user(turns[0]["content"] + "\n\n" + turns[1]["content"]), *turns[2:]]


def trained(name, row, folder, **settings):
    """The text of each of a row's sequences with its trained stretches, read back from the tokens, and the notices."""
    done = publishers.run(name, row, folder, **settings)
    sequences = []
    for sequence in done.rows[0]:
        text, spans = "", []
        for is_trained, tokens in groupby(zip(sequence.ids, sequence.weights, strict=True), lambda t: t[1] > 0):
            start, text = len(text), text + publishers.reference(name).decode([token for token, _ in tokens])
            spans += [(start, len(text))] if is_trained else []
        sequences.append((text, spans))
    return sequences, done.notices


def main(names):
    counts, exceptions = defaultdict(Counter), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INSTEP_CACHE"] = folder
        for name in names or publishers.NAMES:
            for kind in ROWS:
                try:
                    found = outcome(name, kind, Path(folder))
                except AssertionError as error:
                    found = "wrong"
                    print(f"WRONG: {name}, {kind}: {error}")
                counts[kind][found] += 1
                exceptions[kind, found].append(name)
    for (kind, found), templates in sorted(exceptions.items()):
        if found != OUTCOMES[0]:
            print(f"{kind}, {found}: {' '.join(templates)}")
    columns = (*OUTCOMES, "wrong")
    print(f"\n| row | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for kind, found in counts.items():
        print(f"| {kind} | {' | '.join(str(found[column]) for column in columns)} |")
    return int(any(found["wrong"] for found in counts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
