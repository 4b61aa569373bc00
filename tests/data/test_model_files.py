"""The files that a model's tokenizer and template come in."""

import base64
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from instep.data.chat import model_files
from instep.data.chat.tokenizer import open_tokenizer
from instep.errors import InputError
from instep.model_source import find_model
from tests.data import templates as t
from tests.data.kit import model_folder, user

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]


def opened(folder):
    return open_tokenizer(find_model(str(folder)))


def write_tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"Hi"]
    sizes = {"num_vocab_tokens": 257, "default_vocab_size": 263, "default_num_special_tokens": 6}
    tekken = {
        "config": {"pattern": r"\p{L}+|\s+|.", "version": "v7", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [{"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(SPECIALS)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "config.json").write_text('{"model_type": "mistral"}')


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.json", json.dumps({"chat_template": t.GEMMA})),
        ("processor_config.json", json.dumps({"chat_template": [{"name": "default", "template": t.GEMMA}]})),
        ("chat_template.jinja", t.GEMMA),
    ],
    ids=["json", "processor", "jinja"],
)
def test_a_template_that_is_only_in_a_file_of_its_own_is_used_and_saved(tmp_path, name, text):
    model_folder(tmp_path)
    (tmp_path / name).write_text(text)
    tokenizer = opened(tmp_path)
    assert tokenizer.template_origin == "the model's own" and tokenizer.traits.reply_end == "<end_of_turn>"
    tokenizer.tokenizer.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/chat_template.jinja").read_text() == t.GEMMA


def test_the_tokenizers_own_template_comes_first_and_a_damaged_file_is_named(tmp_path):
    (tmp_path / "chat_template.json").write_text('{"chat_template": 7}')
    with pytest.raises(InputError, match=r"in the chat_template.json of .* is not text"):
        opened(model_folder(tmp_path))
    assert opened(model_folder(tmp_path, t.PHI)).traits.reply_end == "<|end|>"


def test_a_mistral_folder_loads_where_transformers_would_prefer_mistral_common(tmp_path, monkeypatch):
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto import tokenization_auto

    model_folder(tmp_path, t.MISTRAL)
    write_tekken(tmp_path)
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    with pytest.raises((ImportError, NameError)) as left_alone:
        tokenization_auto.AutoTokenizer.from_pretrained(tmp_path)
    assert "mistral_common" in left_alone.traceback[-1].path.name
    tokenizer = opened(tmp_path)
    assert tokenizer.decode(tokenizer.encode_prompt([user("Hi")])) == "<s>[INST]Hi[/INST]"


def test_a_folder_with_only_tekken_has_its_start_and_end_tokens(tmp_path):
    write_tekken(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(t.MISTRAL)
    tokenizer = opened(tmp_path)
    assert tokenizer.encode_prompt([user("Hi")]) == [1, 3, 262, 4]
    assert (tokenizer.start_text, tokenizer.stop_ids) == ("<s>", (2,))


def test_the_warning_about_mistrals_pattern_is_passed_on_and_its_advice_works(tmp_path, caplog):
    model_folder(tmp_path, model_type="mistral")
    backend = Tokenizer(models.WordLevel({str(n): n for n in range(100_001)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "isolated")])
    backend.save(str(tmp_path / "tokenizer.json"))
    source = find_model(str(tmp_path))
    model_files.read_tokenizer(source)
    assert '"fix_mistral_regex": true' in caplog.text

    caplog.clear()
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"fix_mistral_regex": True}))
    splitter = model_files.read_tokenizer(source).backend_tokenizer.pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("camelCase")] == ["camel", "Case"] and not caplog.text


@pytest.mark.parametrize(
    ("content", "is_installed", "cause"),
    [
        (b"\n\x0e\n\x05<unk>", False, "Run `pip install sentencepiece protobuf`"),
        (b"\n\x0e\n\x05<unk>", True, "damaged"),
        (b"version https://git-lfs", False, "not downloaded whole"),
        (b"IQ== 0\n", False, "Run `pip install tiktoken`"),
    ],
)
def test_a_lone_tokenizer_model_is_refused_with_the_real_cause(tmp_path, monkeypatch, content, is_installed, cause):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer.model").write_bytes(content + b"\xff")
    monkeypatch.setattr(model_files, "_is_installed", lambda module: is_installed)
    with pytest.raises(InputError, match=f"has tokenizer.model but no tokenizer.json.*{cause}"):
        opened(tmp_path)
