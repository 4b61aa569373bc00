"""Tiny tokenizers, and short ways to prepare rows and look at them."""

import json
from functools import cache
from itertools import groupby

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.data.readers.files import DataFile
from instep.data.schema.columns import ColumnMap

SPECIAL = "<s> </s> <|head|> <|/head|> <|eot|> <|im_start|> <|im_end|> <start_of_turn> <end_of_turn> [INST] [/INST]"
SWALLOWING = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>")
CORPUS = [
    "the cat said Hello and the dog said Hello",
    "Hello user: one two three\n\nassistant: Hello there\n\n\nHi",
] * 5


@cache
def _definition(adds_start, swallows):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=SPECIAL.split(), show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens([AddedToken(marker, rstrip=swallows) for marker in SWALLOWING])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if adds_start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def raw_tokenizer(template=None, adds_start=False):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_definition(adds_start, swallows="<|end|>" in (template or "")))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def model_folder(folder, template=None, **config):
    """All that the data code reads of a model. There are no weights."""
    raw_tokenizer(template).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 4096} | config))
    return str(folder)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def records(path, text_rows="line", **columns):
    return [value for _, value in DataFile(path, ColumnMap.parse(columns), text_rows).records()]


class Run:
    """Data, prepared as training would have it."""

    def __init__(
        self,
        data,
        template=None,
        *,
        kind="sft",
        seed=0,
        date=None,
        adds_start=False,
        raw=None,
        declared_stop_ids=(),
        **settings,
    ):
        self.config = DataConfig(model="unused", data=data, **{"eval_share": 0} | settings)
        raw = raw or raw_tokenizer(template, adds_start)
        self.tokenizer = ChatTokenizer(raw, config=self.config, date=date, declared_stop_ids=declared_stop_ids)
        self.prepared = prepare(self.config, self.tokenizer, seed=seed, kind=kind)
        self.rows = self.prepared.train
        self.notices = "\n".join(self.prepared.notices)

    def texts(self, row=0):
        """Each sequence up to its last trained token, if it has one."""
        ends = [len(one.ids) - int((one.weights[::-1] > 0).argmax()) for one in self.rows[row]]
        return [self.tokenizer.decode(one.ids[:end].tolist()) for one, end in zip(self.rows[row], ends, strict=True)]

    def trained(self, row=0):
        """For each of the row's sequences, the text of each stretch of trained tokens."""
        return [trained_stretches(sequence.ids, sequence.weights, self.tokenizer) for sequence in self.rows[row]]


def trained_stretches(ids, weights, tokenizer):
    stretches = groupby(zip(ids, weights, strict=True), key=lambda token: token[1] > 0)
    return [tokenizer.decode([int(token) for token, _ in tokens]) for trained, tokens in stretches if trained]
