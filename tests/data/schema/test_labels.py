import pytest

from instep.data.prompts import prompt_of
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError
from instep.errors import InputError
from tests.data.kit import assistant, user
from tests.data.schema.kit import read, read_prompt, text, turns

EXCHANGE = [user("Q"), assistant("A")]
PLAIN = {"prompt": "Q", "completion": "A"}
FORMATS = [
    PLAIN,
    {"messages": EXCHANGE},
    {"instruction": "Q", "input": "", "output": "A", "id": 7},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "source": "logs"},
    {"text": "\n\nHuman: Q\n\nAssistant: A"},
]
ARENA = {"prompt": "Q", "response_a": "A", "response_b": "B"}


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("label", "+1", -1.0),
        ("Label", "TRUE", "False"),
        ("label", "up", "down"),
        ("label", "good", "Bad"),
        ("label", "desirable", [False]),
        ("kto_tag", True, False),
        ("thumbs", "👍", "👎"),
        ("thumbsDown", False, True),
        ("feedback", "positive", "negative"),
        ("rating", "thumbs-up", "THUMBS_DOWN"),
        ("is_correct", "yes", "no"),
    ],
)
def test_a_bad_reply_is_skipped_in_any_spelling_and_format(column, good, bad):
    for row in FORMATS:
        example = read(row | {column: good})
        assert example.main.messages == EXCHANGE and column not in example.schema.unread and not example.unread
        with pytest.raises(UnusableRowError, match=f'"{column}" marks the reply as a bad one'):
            read(row | {column: bad})


def test_bad_replies_are_counted_and_never_trained(run):
    done = run([{"messages": [user("Q"), assistant(reply)], "label": reply == "A", "id": 1} for reply in "BAC"])
    assert len(done.rows) == 1 and done.trained() == [["A</s>"]]
    assert 'Skipped 2 rows whose "label" marks the reply as a bad one (first: ' in done.notices


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"rating": 1},
        PLAIN | {"rating": 4.5},
        PLAIN | {"reward": 0},
        PLAIN | {"label": 2},
        PLAIN | {"label": "meh"},
        PLAIN | {"label": "negative"},
        PLAIN | {"feedback": {"thumbs": "down"}},
        PLAIN | {"label": {"value": "down"}},
        PLAIN | {"labels": [True, False]},
        {"messages": [user("Q"), assistant("A", rating=2)]},
    ],
    ids=str,
)
def test_an_unclear_label_is_asked_about_even_if_bad_rows_are_skipped(run, row):
    with pytest.raises(InputError, match=r"line 2: .* unclear .*--columns label=\S+ good=.* --columns label=\."):
        run([PLAIN, row], skip_bad_rows=True)
    example = read(row, label="")
    assert example.schema.unread or example.unread


@pytest.mark.parametrize(
    ("answer", "kept"),
    [({"good": "4..5"}, [4, 5]), ({"good": "3.."}, [3, 4, 5]), ({"good": "1+5"}, [1, 5]), ({"bad": "..4"}, [5, None])],
)
def test_the_answer_says_which_values_are_trained(run, answer, kept):
    rows = [{"prompt": "Q", "completion": str(stars), "meta": {"stars": stars}} for stars in (1, 2, 3, 4, 5, None)]
    done = run(rows, columns={"label": "meta.stars", **answer})
    assert [done.trained(row) for row in range(len(done.rows))] == [[[f"{stars}</s>"]] for stars in kept]


def test_a_label_that_is_not_there_is_refused():
    with pytest.raises(BadRowError, match='have the label "ratng"'):
        read(PLAIN | {"rating": 1}, label="ratng", good="5")
    with pytest.raises(InputError, match="label=COLUMN"):
        read(PLAIN, good="5")


@pytest.mark.parametrize(
    "more",
    [{"feedback": "Say more."}, {"labels": ["maths"]}, {"label": "A"}, {"rating": 3, "liked": 1}],
)
def test_what_only_has_a_labels_name_is_named_as_unread(more):
    example = read(PLAIN | more)
    assert example.main.messages == EXCHANGE and list(example.unread) == [f'column "{next(iter(more))}"']


def test_a_row_with_an_empty_label_is_trained_and_counted(run):
    assert 'Trained 1 row whose "label" is empty' in run([PLAIN | {"label": True}, PLAIN | {"label": None}]).notices


def test_a_label_on_a_turn_or_a_part_masks_that_alone():
    example = read({"messages": [user("Q"), assistant("B", thumbs="down"), user("Q"), assistant("A", thumbs="up")]})
    assert example.main.messages == [user("Q"), assistant("B", weight=0), *EXCHANGE]
    assert example.notes == {'Did not train a reply whose "thumbs" marks it as a bad one in {rows}'}
    assert turns(user("Q"), assistant("A", stars=2), label="stars", good="4..")[1] == assistant("A", weight=0)
    assert turns(assistant([text("B", label=False), text("A")]))[0]["segments"] == [["B", 0], ["A", 1]]


@pytest.mark.parametrize(
    ("row", "columns", "winner"),
    [
        (ARENA | {"winner": "model_a"}, {}, "A"),
        (ARENA | {"winner": "model_b"}, {}, "B"),
        (ARENA | {"preferred": "B"}, {}, "B"),
        (ARENA | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}, {}, "B"),
        (ARENA | {"winner": "b"}, {"chosen": "response_a", "rejected": "response_b"}, "B"),
        (ARENA | {"winner": "b"}, {"chosen": "response_b", "rejected": "response_a"}, "B"),
        (ARENA | {"pick": 0}, {"label": "pick", "good": "1", "bad": "0"}, "B"),
        (ARENA | {"pick": 1}, {"label": "pick", "good": "1", "bad": "0"}, "A"),
        ({"prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": 1}, {}, "B"),
        ({"prompt": "Q", "response1": "A", "response2": "B", "label": 1}, {}, "A"),
        ({"conversation_a": EXCHANGE, "conversation_b": [user("Q"), assistant("B")], "winner": "model_b"}, {}, "B"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "label": "rejected"}, {}, "B"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "label": True}, {}, "A"),
    ],
    ids=str,
)
def test_a_label_says_which_side_of_a_pair_won(row, columns, winner):
    example = read(row, **columns)
    assert example.main.messages == [user("Q"), assistant(winner)]
    assert example.rejected.messages == [user("Q"), assistant("A" if winner == "B" else "B")]


@pytest.mark.parametrize("label", [{"winner": "tie (bothbad)"}, {"winner": None}, {"winner_a": 0, "winner_tie": 1}])
def test_a_pair_with_no_winner_is_skipped(label):
    with pytest.raises(UnusableRowError, match="names no winner"):
        read(ARENA | label)


@pytest.mark.parametrize("row", [ARENA | {"label": 1}, {"prompt": "Q", "chosen": "A", "rejected": "B", "label": 0}])
def test_an_unclear_winner_is_asked_about(row):
    with pytest.raises(UnreadableFileError, match="label=label good=VALUE bad=VALUE"):
        read(row)


def test_a_column_named_rejected_may_be_a_label():
    with pytest.raises(BadRowError, match="--columns label=rejected bad=true"):
        read(PLAIN | {"rejected": True})
    with pytest.raises(UnusableRowError):
        read(PLAIN | {"rejected": True}, label="rejected", bad="true")
    assert read(PLAIN | {"rejected": False}, label="rejected", bad="true").main.messages == EXCHANGE


def test_a_prompt_is_used_whatever_its_label_but_a_bad_reply_is_not_its_answer():
    def answer(row):
        return prompt_of(read_prompt(row)).answer

    assert [answer(row | {"label": False}) for row in FORMATS[:2]] == [None, None]
    assert [answer(PLAIN | {"label": label}) for label in (True, 0, "maths")] == ["A"] * 3
    assert answer({"prompt": "Q", "chosen": "A", "rejected": "B", "winner": "rejected"}) == "B"
    assert answer({"prompt": "Q", "answer": "A", "response": "B", "is_correct": False}) == "A"
    assert answer({"messages": [user("Q"), assistant("B")], "ground_truth": "A", "label": False}) == "A"
    assert answer(ARENA | {"winner": "tie"}) is None
