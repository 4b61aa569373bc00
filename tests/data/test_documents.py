"""Continued pre-training: long documents in pieces, and rows of token ids."""

import json
import random

import pytest

from instep.cli.training import data as data_command
from instep.errors import InputError
from tests.data.kit import Run, assistant, model_folder, raw_tokenizer, user, write_rows

IDS = list(range(30, 40))


def document(seed, words):
    return " ".join(random.Random(seed).choices(["the", "cat", "said", "Hello", "zebra", "猫"], k=words))


def sequences(rows):
    return [sequence for row in range(len(rows)) for sequence in rows[row]]


def predictions(rows):
    """Each target, with the token before it."""
    return [
        (int(one.ids[place - 1]), int(one.ids[place])) for one in sequences(rows) for place in one.weights.nonzero()[0]
    ]


def shown(rows):
    return [(one.ids.tolist(), one.weights.nonzero()[0].tolist()) for one in sequences(rows)]


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("limit", [2, 3, 7, 16])
def test_a_split_keeps_every_target_once(run, adds_start, limit):
    rows = [{"text": document(words, words)} for words in range(1, 25)]
    whole = run(rows, adds_start=adds_start, max_length=4096)
    split = run(rows, adds_start=adds_start, max_length=limit, overlong="split")
    assert predictions(split.rows) == predictions(whole.rows)
    assert split.rows.lengths.max() == limit and split.rows.trained_counts.min() > 0
    assert "Cut" not in split.notices and "into pieces" in split.notices
    if limit > 2:
        assert {one.ids[0] == 0 for one in sequences(split.rows)} == {adds_start}


@pytest.mark.parametrize("seed", range(12))
def test_random_documents_keep_their_targets_and_their_side(run, seed):
    """Every id is used once, so a target names its document and its place."""
    rng = random.Random(seed)
    unused, limit, documents = rng.sample(range(20, 280), 260), rng.randint(2, 12), []
    while len(unused) > 40:
        ids = [unused.pop() for _ in range(rng.randint(2, 40))]
        share = rng.choice([0.2, 0.7, 1])
        documents.append(
            {"input_ids": ids, "labels": [i if rng.random() < share else -100 for i in ids[:-1]] + ids[-1:]}
        )
    prepared = run(documents, max_length=limit, overlong="split", eval_share=0.3, seed=seed).prepared
    trained, held_out = predictions(prepared.train), predictions(prepared.held_out)
    wanted = [
        [(before, label) for before, label in zip(one["input_ids"], one["labels"][1:], strict=False) if label != -100]
        for one in documents
    ]
    assert trained and held_out and sorted(trained + held_out) == sorted(pair for one in wanted for pair in one)
    assert all(set(one) <= set(trained) or set(one) <= set(held_out) for one in wanted)
    assert max(prepared.train.lengths.max(), prepared.held_out.lengths.max()) <= limit


def test_a_document_is_split_to_its_far_end(run):
    text = document(0, 30_000) + " END"
    split = run([{"text": text}], max_length=512, overlong="split", eval_share=0.1)
    tokens = split.tokenizer.tokenizer.encode(text + "</s>")
    assert len(text) > 100_000 and [target for _, target in predictions(split.rows)] == tokens[1:]
    assert "a document's pieces stay together" in split.notices


def test_the_same_documents_are_held_out_whole(run):
    rows = [{"text": document(seed, 5 + 3 * seed)} for seed in range(20)]
    whole, split = (run(rows, eval_share=0.2, max_length=limit, overlong="split").prepared for limit in (4096, 8))
    assert len(whole.held_out) == 4 < len(split.held_out)
    assert predictions(split.held_out) == predictions(whole.held_out)
    assert predictions(split.train) == predictions(whole.train)


def test_conversations_and_pairs_are_cut_and_say_why(run):
    chat = run([[user("Hi"), assistant(document(0, 60))]], max_length=40, overlong="split")
    pair = {"prompt": "Hi", "chosen": document(0, 60), "rejected": document(1, 60)}
    pairs = run([pair], kind="pairs", max_length=40, overlong="split")
    for prepared in (chat, pairs):
        assert len(prepared.rows) == 1 and "only text and token ids are split, which leaves out" in prepared.notices


def test_instep_data_shows_the_pieces(tmp_path, capsys):
    rows = [{"input_ids": IDS}, {"input_ids": IDS}, {"input_ids": IDS[:3]}]
    argv = [str(write_rows(tmp_path / "ids.jsonl", rows)), "--model", model_folder(tmp_path / "model")]
    argv += ["--max-length", "4", "--overlong", "split"]
    data_command.main([*argv, "--json"])
    report = json.loads(capsys.readouterr().out)
    counts = {"rows": 3, "used": 3, "cut": 0, "split": 2, "pieces": 6, "duplicates": 1, "trained_tokens": 20}
    assert {name: report[name] for name in counts} == counts
    data_command.main(argv)
    text = capsys.readouterr().out
    assert "2 rows, into 6 pieces" in text and "line 1, piece 2" in text and "token ids (input_ids)" in text


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, [(IDS, [*range(1, 10)])]),
        ({"labels": IDS}, [(IDS, [*range(1, 10)])]),
        ({"labels": [-100] * 6 + [36, -100, 38, 39]}, [(IDS, [6, 8, 9])]),
        ({"completion_mask": [0] * 7 + [1] * 3, "assistant_masks": [1] * 9 + [0]}, [(IDS, [7, 8])]),
        ({"labels": IDS, "attention_mask": [0] * 4 + [1] * 3 + [0] * 3}, [(IDS[4:7], [1, 2])]),
        ({"seq_lengths": [7, 3]}, [(IDS[:7], [*range(1, 7)]), (IDS[7:], [1, 2])]),
        ({"position_ids": [*range(7), 0, 1, 2]}, [(IDS[:7], [*range(1, 7)]), (IDS[7:], [1, 2])]),
        ({"input_ids": [IDS[:3]], "labels": "[-100, -100, 32]", "source": "web"}, [(IDS[:3], [2])]),
    ],
)
def test_token_ids_are_trained_as_their_columns_say(run, columns, expected):
    assert shown(run([{"input_ids": IDS} | columns] * 2).rows) == expected * 2


def test_a_file_of_one_row_and_a_file_of_columns(run):
    assert shown(run([{"input_ids": IDS[:3], "labels": IDS[:3]}]).rows) == [(IDS[:3], [1, 2])]
    assert shown(run([{"input_ids": [IDS[:3], IDS[3:5]]}]).rows) == [(IDS[:3], [1, 2]), (IDS[3:5], [1])]


@pytest.mark.parametrize(("pad", "kept"), [("<|eot|>", 0), ("</s>", 1)])
def test_padding_without_a_mask_is_not_trained(tmp_path, pad, kept):
    raw = raw_tokenizer()
    raw.pad_token = pad
    padded = Run(write_rows(tmp_path / "ids.jsonl", [{"input_ids": IDS + [raw.pad_token_id] * 5}]), raw=raw)
    assert shown(padded.rows)[0][0] == IDS + [raw.pad_token_id] * kept and "Left out the padding" in padded.notices


def test_labels_hold_through_a_split_and_a_cut(run):
    rows = [{"input_ids": IDS, "labels": [-100, 31, -100, -100, -100, -100, -100, 37, 38, 39]}]
    assert predictions(run(rows, max_length=3, overlong="split").rows) == [(30, 31), (36, 37), (37, 38), (38, 39)]
    cut = run(rows, max_length=8)
    assert shown(cut.rows) == [(IDS[:8], [1, 7])] and "leaves out 2 tokens" in cut.notices


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [30, 50_000]}, "the token id 50000 is outside"),
        ({"input_ids": [30, -100]}, "the token id -100 is outside"),
        ({"input_ids": [30, 10**400]}, "far too large"),
        ({"input_ids": [30, 1.5]}, "not whole"),
        ({"input_ids": ["the", "cat"]}, "should be a list of numbers"),
        ({"labels": [*IDS[1:], -100]}, "shifted by one"),
        ({"labels": IDS[1:]}, '"labels" has 9 values, but "input_ids" has 10'),
        ({"labels": [-1, *IDS[1:]]}, '"labels" has -1 at position 0'),
        ({"labels": 0}, "should be a list of numbers"),
        ({"attention_mask": [1] * 4 + [0] + [1] * 5}, "hides tokens between others"),
        ({"attention_mask": [1] * 5 + [2] * 5}, "other values than 0 and 1"),
        ({"position_ids": [*range(9), 20]}, "jump"),
        ({"seq_lengths": [4, 4]}, "add up to the row's 10 tokens"),
        ({"mask": [1] * 10}, "mask"),
        ({"pixel_values": [[0.5]]}, "media"),
        ({"text": "A", "labels": [-100] * 5 + IDS[5:]}, "--columns input_ids=input_ids"),
    ],
)
def test_a_faulty_row_of_ids_is_named(run, columns, message):
    rows = [{"input_ids": IDS}, {"input_ids": IDS} | columns]
    with pytest.raises(InputError, match="line 2") as refusal:
        run(rows)
    assert message in str(refusal.value)
    assert len(run(rows, skip_bad_rows=True).rows) == 1


def test_columns_chooses_between_a_text_and_its_ids(run):
    rows = [{"text": "the cat", "input_ids": IDS, "labels": [-100] * 9 + [39]}]
    assert shown(run(rows, columns={"input_ids": "input_ids"}).rows) == [(IDS, [9])]
    assert run(rows, columns={"text": "text"}).texts() == ["the cat</s>"]
    assert shown(run(rows, columns={"input_ids": "input_ids", "mask": ""}).rows) == [(IDS, [*range(1, 10)])]


@pytest.mark.parametrize("kind", ["pairs", "prompts"])
def test_only_supervised_training_takes_ids(run, kind):
    with pytest.raises(InputError, match=r"line 1: .*token ids"):
        run([{"input_ids": IDS}] * 2, kind=kind)


def test_train_on_is_said_not_to_apply_to_token_ids(run):
    assert "not --train-on, in 1 row" in run([{"input_ids": IDS}], train_on="last").notices
