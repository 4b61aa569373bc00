"""Rows read as feedback: which replies count, and with which label."""

import numpy as np
import pytest

from instep.data.tokenized.mismatched import WithMismatched
from instep.errors import InputError
from tests.data.kit import Run, assistant, user, write_rows


@pytest.fixture
def read(tmp_path):
    def read(rows, **settings):
        run = Run(write_rows(tmp_path / "rows.jsonl", rows), kind="feedback", chat_template="chatml", **settings)
        read.prepared, read.decode = run.prepared, run.tokenizer.tokenizer.decode
        found = read.prepared.train
        replies = [read.decode(one.ids[one.weights > 0]) for [one] in map(found.__getitem__, range(len(found)))]
        return [
            (text.replace("<|im_end|>", "|"), not bad)
            for text, bad in zip(replies, found.column("undesirable"), strict=True)
        ]

    return read


def labelled(*labels):
    return [{"prompt": f"q{number}", "completion": "abc"[number], **label} for number, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("label", 1.0, -1.0),
        ("Label", "TRUE", "False"),
        ("label", "positive", "negative"),
        ("kto_tag", "yes", "no"),
        ("thumbs", "👍", "👎"),
        ("thumbs", "👍🏽", "👎\ufe0f"),
        ("feedback", "Thumbs Up", "thumbs-down"),
        ("rating", "good", "bad"),
        ("thumbs_down", False, True),
    ],
)
def test_a_label_in_any_usual_spelling(read, key, good, bad):
    assert read(labelled({key: good}, {key: bad}, {key: None})) == [("a|", True), ("b|", False)]
    assert any("Skipped 1 row whose label is empty" in text for text in read.prepared.notices)


def test_a_placeholder_is_no_verdict_even_where_all_but_the_good_values_are_bad(read):
    rows = labelled({"label": "N/A"}, {"label": "\N{MINUS SIGN}1"}, {"label": "-"})
    assert read(rows) == read(rows, columns={"label": "label", "good": "1"}) == [("b|", False)]


def test_a_scale_needs_its_values_named_and_its_middle_is_skipped(read):
    rows = labelled({"rating": 1}, {"rating": 3}, {"rating": 5})
    with pytest.raises(InputError, match=r'line 1: "rating" is "1", .* label=rating good=4\.\.5 bad=1\.\.2'):
        read(rows, skip_bad_rows=True)
    assert read(rows, columns={"label": "rating", "good": "4..5", "bad": "..2"}) == [("a|", False), ("c|", True)]
    assert read(rows, columns={"label": "rating", "good": "4.."}) == [("a|", False), ("b|", False), ("c|", True)]
    assert read(rows, columns={"label": "rating", "bad": "1"}) == [("a|", False), ("b|", True), ("c|", True)]


@pytest.mark.parametrize("on_turns", [False, True])
def test_of_0_and_minus_1_only_one_can_mean_undesirable(read, on_turns):
    rows = labelled({"vote": -1}, {"vote": 1}, {"vote": 0})
    if on_turns:
        rows = [{"messages": [user(row["prompt"]), assistant(row["completion"], vote=row["vote"])]} for row in rows]
    with pytest.raises(InputError, match="line 3: the labels now have both 0 and -1"):
        read(rows, skip_bad_rows=True)
    assert read(rows, columns={"label": "vote", "good": "1", "bad": "-1"}) == [("a|", False), ("b|", True)]


def test_further_labels_are_details_and_contradictions_are_skipped(read):
    rows = labelled(
        {"label": False, "rating": 4.5, "feedback": "Too long"},
        {"thumbs_up": False, "thumbs_down": False},
        {"label": None, "rating": 2},
    )
    assert read(rows) == [("a|", False)]
    assert any('did not read the column "rating"' in text for text in read.prepared.notices)


def test_a_row_with_no_label_is_refused(read):
    with pytest.raises(InputError, match=r'line 2: has no label .* also has "score"'):
        read(labelled({"label": True}, {"score": 0.9}))


def test_a_pair_is_two_labelled_replies(read):
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "r", "response_a": "c", "response_b": "d", "winner": "b"},
        {"prompt": "s", "chosen": "", "rejected": "e"},
        {"prompt": "t", "chosen": "f", "rejected": ""},
        {"prompt": "u", "chosen": "g", "rejected": "g"},
    ]
    good, bad = ([text for text, label in read(rows) if label == kind] for kind in (True, False))
    assert (good, bad) == (["a|", "d|", "f|"], ["b|", "c|", "e|", "|"])


def test_a_label_judges_what_the_assistant_says_after_the_users_last_turn(read):
    rows = [
        {"messages": [user("q"), assistant("a"), user("r"), assistant("b")], "label": False},
        {"messages": [user("q"), assistant("c"), {"role": "tool", "content": "3"}, assistant("d")], "label": True},
        {
            "messages": [
                user("q"),
                assistant("e", thumbs="down"),
                user("r"),
                assistant("f"),
                user("s"),
                assistant("g", thumbs="up"),
            ]
        },
        {"messages": [user("q"), assistant("h", label=False)], "label": True},
        {"messages": [user("q"), assistant("i", thumbs=None)]},
    ]
    assert read(rows) == [("b|", False), ("c|d|", True), ("e|", False), ("g|", True)]
    assert "user\nq<|im_end|>\n<|im_start|>assistant\ne<|im_end|>" in read.decode(read.prepared.train[3][0].ids)


def test_weights_and_too_many_labels_are_refused(read):
    with pytest.raises(InputError, match="feedback counts a reply whole"):
        read([{"messages": [user("q"), assistant("a", weight=0.5)], "label": True}])
    with pytest.raises(InputError, match="257 labelled replies"):
        read([{"messages": [user("q"), assistant("a", label=True)] * 257}])


def test_each_prompt_is_mismatched_with_the_reply_to_another(read):
    read([{"prompt": f"q{number}", "chosen": f"a{number}", "rejected": "b" * 9 * number + "b"} for number in range(4)])
    limit = int(read.prepared.train.lengths.max()) - 3
    rows = WithMismatched(read.prepared.train, limit)
    assert sorted(rows.partners) == list(range(8)) and (rows.partners // 2 != np.arange(8) // 2).all()
    for item, partner in enumerate(rows.partners):
        mismatched, other = rows[item][1], rows[partner][0]
        assert len(mismatched.ids) <= limit and f"q{item // 2}" in read.decode(mismatched.ids[mismatched.weights == 0])
        assert read.decode(other.ids[other.weights > 0]).startswith(read.decode(mismatched.ids[mismatched.weights > 0]))
