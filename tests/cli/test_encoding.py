"""Every command that reads a data file obeys --encoding."""

import json

import pytest
from transformers import LlamaForSequenceClassification

from instep.errors import InputError
from tests.commands import in_process
from tests.tiny import tiny_tokenizer

# EBCDIC is never detected, and garbles ASCII too, so it also shows if a stage is told it for its UTF-8 share.
ENCODING = "cp500"
COMMANDS = {
    "data": ("data ROWS --model MODEL", "café"),
    "plan": ("plan dpo --model MODEL --data ROWS --device cpu", "<- chosen"),
    "eval": ("eval MODEL --data ROWS --device cpu", "loss"),
    "score": ("score SCORER --data ROWS --device cpu", "Of 8 pairs"),
    "compare": ("compare MODEL MODEL --data ROWS --limit 1 --max-new-tokens 1 --device cpu", "café"),
    "pipeline": (
        "pipeline --model MODEL --data ROWS --eval-data UNSEEN --out OUT --algorithm dpo --split 0 0 1 --steps 1 "
        "--batch-size 2 --max-new-tokens 1 --device cpu",
        "thé",
    ),
}


def write_pairs(path, word, count):
    rows = [{"prompt": f"{word} {n}", "chosen": "oui", "rejected": "non"} for n in range(count)]
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding=ENCODING)
    return path


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_is_read_once_its_encoding_is_named(name, ranks, tiny, tmp_path):
    line, expected = COMMANDS[name]
    paths = {
        "MODEL": tiny,
        "SCORER": tmp_path / "scorer",
        "ROWS": write_pairs(tmp_path / "rows.jsonl", "café", 8),
        "UNSEEN": write_pairs(tmp_path / "unseen.jsonl", "thé", 2),
        "OUT": tmp_path / "out",
    }
    argv = [paths.get(word, word) for word in line.split()]

    def body(world):
        if name == "score":
            scorer = LlamaForSequenceClassification.from_pretrained(tiny, num_labels=1, pad_token_id=2)
            scorer.save_pretrained(paths["SCORER"])
            tiny_tokenizer().save_pretrained(paths["SCORER"])
        with pytest.raises(InputError, match=r"rows\.jsonl"):
            in_process(world, argv)
        with pytest.raises(InputError, match="must name a text codec"):
            in_process(world, [*argv, "--encoding", "none"])
        return in_process(world, [*argv, "--encoding", ENCODING])

    assert expected in ranks(1).run(body)[0]
