"""Rows in the shapes of well-known data sets, whose further columns must neither stop a run nor cost it a row."""

import pytest

from instep.data.schema.records import BadRowError, UnreadableFileError
from tests.data.kit import assistant, user
from tests.data.schema.kit import read, read_prompt

EXCHANGE = [user("Q"), assistant("A")]
SHAREGPT = [{"from": "human", "value": "Q", "weight": None}, {"from": "gpt", "value": "A", "weight": None}]
ANNOTATIONS = {"name": ["spam", "quality"], "value": [0.0, 0.9]}
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}

TEXTS = {
    "IMDB": {"label": 0},
    "IMDB, unsupervised": {"label": -1},
    "AG News": {"label": 3},
    "tweets": {"label": "negative"},
    "GoEmotions": {"labels": [0, 27]},
    "OASST": {"role": "prompter", "review_result": False, "labels": ANNOTATIONS},
    "reviews": {"rating": 1.0, "images": []},
    "CC-News": {"image_url": "https://news.example/1.jpg"},
    "tokenised": {"input_ids": [1, 2], "attention_mask": [1, 1], "labels": [1, 2]},
}
CHATS = {
    "Dolly": {"instruction": "Q", "context": "", "response": "A", "category": "open_qa"},
    "HelpSteer": {"prompt": "Q", "response": "A", "helpfulness": 0, "correctness": 0},
    "UltraChat": {"prompt": "Q", "prompt_id": "1", "messages": EXCHANGE},
    "OASST": {"messages": [user("Q"), assistant("A", rank=0, labels={"quality": {"value": 0.8, "count": 3}})]},
    "OpenHermes": {"conversations": SHAREGPT, "avatarUrl": "data:image/png;base64,iVBORw0KGgo"},
    "tagged": {"conversations": SHAREGPT, "label": {"ability_en": ["logic"]}},
}
PAIRS = {
    "UltraFeedback": {"messages": EXCHANGE, "score_chosen": 8.0, "score_rejected": 3.0},
    "Orca": {"rating": [9.0, 7.0], "status": "tie"},
    "by topic": {"label": "safety"},
    "with a margin": {"preference": 2},
    "from an arena": {"winner": "model_b"},
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_is_trained_whatever_its_class(name):
    example = read({"text": "A film."} | TEXTS[name])
    named = example.schema.unread + "".join(example.unread)
    assert example.main == "A film." and all(f'"{column}"' in named for column in TEXTS[name])


@pytest.mark.parametrize("name", CHATS)
def test_a_reply_is_trained_whatever_its_annotations(name):
    example = read(CHATS[name])
    assert example.main.messages == EXCHANGE and (example.schema.unread or example.unread)


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_that_its_columns_rank_stays_as_it_is(name):
    example = read(PAIR | PAIRS[name])
    assert example.main.messages == EXCHANGE and (example.schema.unread or example.unread)
    assert read_prompt(PAIR | PAIRS[name]).answer is None  # so the chosen reply stands in for it


def test_the_number_of_the_class_that_is_the_reply_is_no_verdict_on_it():
    row = {"text": "Q", "label": 0, "label_text": "A"}
    assert read(row, prompt="text", completion="label_text").main.messages == EXCHANGE


def test_what_would_make_a_wrong_model_is_still_stopped():
    with pytest.raises(BadRowError, match="holds media"):
        read({"prompt": "Q", "completion": "A", "image_url": "https://news.example/1.jpg"})
    with pytest.raises(UnreadableFileError, match="which side"):
        read({"prompt": "Q", "ref_A": "A", "ref_B": "B", "labels": 0}, chosen="ref_A", rejected="ref_B")
    with pytest.raises(UnreadableFileError, match="which side"):
        read(PAIR | {"preference": -2})
