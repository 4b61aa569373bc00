import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from instep.data.chat.tokenizer import ChatTokenizer, load_tokenizer, open_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.errors import InputError
from instep.model_source import find_model
from tests.data import templates as t
from tests.data.kit import model_folder, trained_stretches, user, write_rows


def load(folder, **settings):
    return load_tokenizer(find_model(folder), DataConfig(model=folder, data="unused", **settings))


def test_new_tokens_are_trained_and_survive_saving(tmp_path):
    folder = model_folder(tmp_path / "base")
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "<ask> a", "completion": "<say> b"}])
    config = DataConfig(model=folder, data=path, add_tokens=("<ask>", "<say>"), eos_token="<done>")
    size = len(load(folder).tokenizer)
    tokenizer = load_tokenizer(find_model(folder), config)
    [sequence] = prepare(config, tokenizer, seed=0).train[0]
    assert (
        len(tokenizer.tokenizer) == size + 3
        and tokenizer.stop_ids[0] == size + 2 == sequence.ids[sequence.weights > 0][-1]
    )
    assert size in sequence.ids and sequence.ids[sequence.weights > 0][0] == size + 1

    tokenizer.tokenizer.save_pretrained(folder)
    saved = open_tokenizer(find_model(folder))
    prompt = saved.encode_prompt([user("<ask> a")])
    assert saved.stop_ids == tokenizer.stop_ids and prompt == sequence.ids[: sequence.weights.argmax()].tolist()
    assert prompt == saved.tokenizer.apply_chat_template([user("<ask> a")], add_generation_prompt=True)["input_ids"]


def test_prompts_for_chat_take_a_runs_system_prompt_and_template_arguments(tmp_path):
    source = find_model(model_folder(tmp_path, t.QWEN_3))
    tokenizer = open_tokenizer(source, system_prompt="S", template_args={"enable_thinking": False})
    prompt = tokenizer.decode(tokenizer.encode_prompt([user("a")]))
    assert prompt.startswith("<|im_start|>system\nS<|im_end|>") and prompt.endswith("<think></think>\n")


def test_an_end_token_that_the_template_would_not_use_is_refused(tmp_path):
    folder = model_folder(tmp_path, t.GEMMA)
    with pytest.raises(InputError, match="--eos-token is <done>, but the chat template ends turns with <end_of_turn>"):
        load(folder, eos_token="<done>")
    for settings in ({"chat_template": "plain"}, {"chat_template": t.GEMMA.replace("<end_of_turn>", "<done>")}):
        tokenizer = load(folder, eos_token="<done>", **settings)
        assert tokenizer.decode(list(tokenizer.stop_ids)) == "<done>"


def test_stop_ids_start_with_the_turns_end_and_keep_those_declared(tmp_path):
    folder = model_folder(tmp_path, t.PHI)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 4]}))
    tokenizer = load(folder)
    assert tokenizer.decode(list(tokenizer.stop_ids)) == "<|end|></s><|eot|>"


def test_a_template_comes_from_a_file_and_a_bad_one_is_refused(tmp_path):
    folder, file = model_folder(tmp_path, t.GEMMA), tmp_path / "mine.jinja"
    file.write_bytes(t.PHI.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(folder, chat_template=str(file)).tokenizer.chat_template == t.PHI
    for template, message in (("absent.jinja", "is not a file"), ("{% for %}", "not valid Jinja, at its line 1")):
        with pytest.raises(InputError, match=message):
            load(folder, chat_template=template)


def test_the_length_stays_within_the_models_positions(tmp_path):
    assert load(model_folder(tmp_path)).max_length == 2048
    folder = model_folder(tmp_path, max_position_embeddings=128)
    assert (load(folder).max_length, load(folder, max_length=64).max_length) == (128, 64)
    with pytest.raises(InputError, match="has only 128 positions"):
        load(folder, max_length=129)


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="tokenizer"):
        load(str(tmp_path))


def test_the_loss_mask_with_a_tokenizer_that_writes_spaces_as_marks(tmp_path):
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "▁", "▁Hi", "▁Hello", *"<>/sHielo"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    raw = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=t.MISTRAL)
    raw.add_tokens(["[INST]", "[/INST]"], special_tokens=True)
    config = DataConfig(
        model="m", data=write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi </s>", "completion": "Hello"}])
    )
    tokenizer = ChatTokenizer(raw, config=config)
    [sequence] = prepare(config, tokenizer, seed=0).train[0]
    tokens = ["<s>", "[INST]", "▁Hi", "▁", *"</s>", "[/INST]", "▁Hello", "</s>"]
    assert raw.convert_ids_to_tokens(sequence.ids) == tokens
    assert trained_stretches(sequence.ids, sequence.weights, tokenizer) == ["Hello</s>"]
