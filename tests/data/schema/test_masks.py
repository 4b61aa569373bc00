import pytest

from instep.data.schema.records import BadRowError, UnusableRowError
from instep.errors import InputError
from tests.data.kit import assistant, user
from tests.data.schema.kit import read, text, turns

PLAIN = {"prompt": "Q", "completion": "A"}
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}


def spans(*given):
    return [{"begin_offset": begin, "end_offset": end, "train": train} for begin, end, train in given]


@pytest.mark.parametrize(
    ("mask", "weight"),
    [
        ({"train": False}, 0),
        ({"loss": "false"}, 0),
        ({"loss_scale": 0}, 0),
        ({"lossScale": 2.5}, 2.5),
        ({"loss": True, "loss_scale": 2}, 2),
        ({"loss": False, "loss_scale": 2}, 0),
        ({"masked": True}, 0),
        ({"weight": 0.5}, 0.5),
    ],
    ids=str,
)
def test_a_mask_on_a_turn_or_on_its_only_part(mask, weight):
    assert turns(assistant("A", **mask)) == turns(assistant([text("A", **mask)])) == [assistant("A", weight=weight)]


def test_which_way_a_key_named_mask_points_is_asked():
    turn = assistant("A", mask=True)
    with pytest.raises(BadRowError, match=r"--columns weight=mask .* masked=mask .* mask= "):
        turns(turn)
    assert turns(turn, weight="mask") == [assistant("A", weight=1)]
    assert turns(turn, masked="mask") == [assistant("A", weight=0)]
    example = read({"messages": [turn | {"train": False}]}, mask="")
    assert example.main.messages == [assistant("A")] and len(example.unread) == 2


@pytest.mark.parametrize(
    "turn",
    [
        assistant("No. Yes!", train_detail=spans((0, 3, False), (4, 7, True))),
        assistant("No. Yes!", train_detail=spans((4, 8, True), (0, 4, False))),
        assistant("No. Yes!", training_detail=spans((4, 7, True))),
        assistant([text("No. ", train=False), text("Yes!")]),
        assistant([text("No. ", weight=0), text(""), text("Yes!", loss_scale=1)]),
    ],
    ids=["inclusive", "as slices", "unlisted", "parts", "weights"],
)
def test_a_mask_within_a_turn_gives_segments(turn):
    expected = assistant("No. Yes!", segments=[["No. ", 0], ["Yes!", 1]])
    assert turns(turn) == [expected] and turns(turn | {"weight": 2}) == [expected | {"weight": 2}]


def test_segments_still_make_up_the_content_once_accents_are_joined():
    [message] = turns(assistant("e\u0301te\u0301", train_detail=spans((2, 4, True))))
    assert message == assistant("\u00e9t\u00e9", segments=[["\u00e9", 0], ["t\u00e9", 1]])


def test_text_and_calls_that_are_joined_keep_their_weights():
    call = {"role": "tool_call", "content": '{"name": "look"}'}
    assert turns(assistant("A", loss=False), call | {"loss_scale": 2}, call) == [
        assistant("A", tool_calls=[CALL, CALL], weight=2, segments=[["A", 0]])
    ]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (assistant("Yes", train_detail=spans((0, 2, True), (1, 2, False))), "overlap at character 1"),
        (assistant("Yes", train_detail=spans((5, 9, True))), "within the turn's 3 characters"),
        (assistant("Yes", train_detail=[{"begin_offset": 0, "end_offset": 2}]), 'needs "train"'),
        (assistant("Yes", loss_mask=[0, 1]), "not a number from 0 up"),
        (assistant("Yes", reasoning="R", reasoning_train_detail=spans((0, 0, False))), "can't be applied"),
        (assistant("", tool_calls=[CALL | {"train": False}]), "can't be applied"),
        (assistant([{"type": "thinking", "thinking": "R", "train": False}, text("A")]), "masks some of a turn's"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(turn, message):
    with pytest.raises(BadRowError, match=message):
        turns(user("Q"), turn)
    assert read({"messages": [user("Q"), turn]}, mask="").unread


def test_the_weight_of_a_row():
    row = {"messages": [user("Q"), assistant("A", weight=3)], "sample_weight": 0.5}
    assert read(row).main.messages[1] == assistant("A", weight=1.5)
    for row in (PLAIN | {"weight": 0}, {"text": "A", "train": False}):
        with pytest.raises(UnusableRowError, match="weight of 0"):
            read(row)
    with pytest.raises(BadRowError, match="--columns weight=weight"):
        read(PLAIN | {"weight": 72.5})
    assert read(PLAIN | {"weight": 72.5}, weight="weight").main.messages[1] == assistant("A", weight=72.5)
    assert list(read(PLAIN | {"weight": "2 kg"}).unread) == ['column "weight"']
    for row in ({"text": "A", "loss_weight": 2}, PLAIN | {"completion_mask": [0, 1]}):
        with pytest.raises(BadRowError, match="--columns mask="):
            read(row)


def test_a_pair_may_have_weights_only_before_its_sides_part(run):
    row = {"prompt": [user("Hi"), assistant("Hello", weight=0), user("Q")], "chosen": "A", "rejected": "B"}
    assert run([row], kind="pairs").trained() == [["A</s>"], ["B</s>"]]
    with pytest.raises(InputError, match="sides differ has a weight"):
        run([row | {"chosen": [assistant("A", weight=0)]}], kind="pairs")


def test_training_on_everything_leaves_out_a_users_turn_with_a_weight_of_0(run):
    row = [user("one") | {"weight": 0}, assistant("A"), user("two") | {"weight": 1}, assistant("B")]
    done = run([row], train_on="everything")
    trained = "".join(done.trained()[0])
    assert "one" not in trained and "two" in trained and "although --train-on is everything" in done.notices
