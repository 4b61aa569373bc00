import copy
import json

import pytest

from instep.data.schema.records import BadRowError
from tests.data.kit import assistant, user
from tests.data.schema.kit import read, read_prompt, text
from tests.data.schema.vendors import VENDORS

PLAIN = {"prompt": "Q", "completion": "A"}
PNG = "iVBORw0KGgoAAAANSUhEUg"
DATA_URL = f"data:image/png;base64,{PNG}"


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


def with_key_planted(row, key, value):
    """The row, once for each object in it, with the key added to that object."""
    row = json.loads(json.dumps(row))
    for number in range(len(list(objects_in(row)))):
        planted = copy.deepcopy(row)
        list(objects_in(planted))[number][key] = value
        yield planted


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_key_planted_anywhere_is_used_or_named(vendor):
    for row in with_key_planted(VENDORS[vendor][0], "planted", "x"):
        example = read(row)
        assert "planted" in repr((example.main, example.unread, example.schema.unread)), row


@pytest.mark.parametrize("vendor", VENDORS)
def test_an_image_planted_anywhere_is_refused_or_is_a_tools_own_data(vendor):
    for row in with_key_planted(VENDORS[vendor][0], "image", "planted.png"):
        try:
            conversation = read(row).main
        except BadRowError as error:
            assert "--columns media=" in str(error)
        else:
            data = [(message.get("tool_calls"), message.get("result")) for message in conversation.messages]
            assert "planted.png" in repr((data, conversation.tools)), row


def test_unread_keys_are_counted_by_row(run):
    thought = {"type": "thinking", "thinking": "Why", "signature": "abc"}
    marked = [user("Q") | {"sent": 1}, assistant([thought, {"type": "redacted_thinking", "data": "x"}], sent=2)]
    notices = run([[user("Q"), assistant("A", audio=None, annotations=[])], marked, marked]).notices
    for name in ('key "sent" of a turn', 'key "signature" of a content part', 'content part "redacted_thinking"'):
        assert f"In 2 rows, did not read the {name} (first: " in notices
    assert notices.count("did not read") == 3


def test_the_list_of_unread_keys_is_bounded(run):
    notices = run([[user("Q"), assistant("A", **{f"key{n}": 1})] for n in range(100)]).notices
    assert notices.count("did not read the key") == 40 and "further keys" in notices


@pytest.mark.parametrize(
    ("row", "columns", "name"),
    [
        ({"messages": [user("Q") | {"reasoning": "R"}]}, {}, '"reasoning" of a turn'),
        ({"messages": [user([{"type": "thinking", "thinking": "R"}])]}, {}, 'part "thinking"'),
        ({"messages": [user("Q") | {"text": "other"}]}, {}, '"text" of a turn'),
        ({"messages": [user([{"type": "tool_result", "content": "R", "is_error": True}])]}, {}, '"is_error"'),
        (PLAIN | {"tools": [{"name": "look", "cache_control": {"type": "ephemeral"}}]}, {}, '"cache_control"'),
        (PLAIN | {"chosen": "B", "rejected": "C"}, {}, '"completion"'),
        ({"context": "C", "chosen": "A", "rejected": "B"}, {}, '"context"'),
        ({"system": "S", "chosen": "A", "rejected": "B"}, {}, '"system"'),
        ({"a": {"b": "Q", "c": "A", "d": 1}}, {"prompt": "a.b", "completion": "a.c"}, 'key "d" of "a"'),
    ],
)
def test_a_known_key_that_goes_unused_is_named(row, columns, name):
    example = read(row, **columns)
    assert [name in unread for unread in (*example.unread, example.schema.unread) if unread] == [True]


def test_a_prompt_that_a_whole_conversation_replaces_is_counted():
    assert not read({"prompt": "Q", "completion": [user("Q"), assistant("A")]}).notes
    assert "Left out the prompt" in str(read({"prompt": "Q", "completion": [user("Other"), assistant("A")]}).notes)


def with_result(content):
    return {"messages": [user("Q"), {"role": "tool", "content": content}, assistant("A")]}


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"images": ["a.png"]},
        PLAIN | {"image": "coco/1.jpg"},
        PLAIN | {"audioPath": "a.wav"},
        PLAIN | {"video_2": {"path": "a.mp4"}},
        PLAIN | {"scan": {"bytes": b"\x89PNG\r\n", "path": None}},
        PLAIN | {"attachment": DATA_URL},
        {"prompt": "Q", "chosen": "A", "rejected": "B", "images": ["a.png"]},
        {"prompt": DATA_URL, "completion": "A"},
        {"prompt": f"What is ![this]({DATA_URL})?", "completion": "A"},
        {"messages": [user("Q") | {"images": [PNG]}]},
        {"messages": [user([text("Q"), {"type": "image"}])]},
        {"messages": [user([{"type": "input_audio", "input_audio": {"data": "x"}}])]},
        {"messages": [user([{"inlineData": {"mimeType": "image/png", "data": PNG}}])]},
        {"messages": [user([{"document": {"format": "pdf", "source": {"bytes": "x"}}}])]},
        {"messages": [user([{"type": "tool_result", "content": [{"type": "image", "source": {"data": PNG}}]}])]},
        {"messages": [user([{"toolResult": {"content": [{"image": {"format": "png"}}]}}])]},
        {"messages": [user([{"functionResponse": {"response": {}, "parts": [{"fileData": {"fileUri": "x"}}]}}])]},
        with_result([text("Here"), {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]),
        with_result({"screen": PNG}),
        with_result({"screen": b"\x89PNG\r\n"}),
        with_result(f"Saved as {DATA_URL}"),
    ],
    ids=str,
)
def test_media_is_refused_with_a_way_out(row):
    for reader in (read, read_prompt):
        with pytest.raises(BadRowError, match=r"--columns media=.*--skip-bad-rows"):
            reader(row)
        example = reader(row, media="")
        assert example.schema.unread or example.unread or example.notes


@pytest.mark.parametrize("none", [None, "", [], [None], "[]", float("nan"), False, {"bytes": None, "path": None}])
def test_an_empty_column_of_media_is_fine(none):
    assert read(PLAIN | {"images": none}).main == read(PLAIN).main


def test_media_that_was_cut_out_of_a_result_is_text():
    assert not read(with_result(f'{{"code": "{DATA_URL}... (truncated)"}}')).notes


def test_code_that_quotes_a_data_url_is_text():
    code = f'<img src="{DATA_URL}">'
    assert read({"prompt": "Q", "completion": code}).main.messages[1] == assistant(code)
