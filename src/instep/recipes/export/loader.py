"""How a user loads an export with plain transformers and peft: as code for its card, and as a call that does so."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import PreTrainedModel

from instep.lm.hf.loading import (
    SAFELY,
    forget_quantization,
    load_config,
    load_deferred,
    quietly,
    read_headers,
    undo_rounding,
)
from instep.lm.hf.score_head import is_scorer
from instep.lm.lora.trainable_tokens import token_layers
from instep.model_source import ModelSource, StoredQuantization, stored_quantization

_OWN_SCORER = """\
class RewardModel(GenericForSequenceClassification, {family}):  # transformers has none for this family
    base_model_prefix = "{prefix}"
    config_class = {config}

{more}    def forward(self, input_ids, **inputs):  # for rows without padding
        return SequenceClassifierOutput(logits=self.score(self.base_model(input_ids)[0][:, -1]))

"""
_OWN_SCORER_IMPORTS = [
    "from transformers.modeling_layers import GenericForSequenceClassification",
    "from transformers.modeling_outputs import SequenceClassifierOutput",
]
_WITHOUT_LM_HEAD = """\
    def post_init(self):  # the base model is a whole language model, which then gives hidden states for logits
        self.base_model.set_output_embeddings(torch.nn.Identity())
        super().post_init()

"""
_DEQUANTIZING = {
    "mxfp4": "Mxfp4Config(dequantize=True)",
    "fp8": "FineGrainedFP8Config(dequantize=True)",
    "compressed-tensors": "CompressedTensorsConfig(run_compressed=False)",
}
"""By `quant_method`, what makes transformers load plain weights."""


@dataclass(frozen=True)
class Loader:
    """What it takes to load one export as the model that was trained."""

    model_class: Any
    """One of transformers' Auto classes, or the scorer that instep made for a family that has none."""
    arguments: dict[str, Any]
    """For `from_pretrained`."""
    is_adapter: bool = False
    vocabulary: int | None = None
    """The size that an adapter's base must be given first."""
    pad_token_id: int | None = None
    """Of a reward model's adapter, which has no config to hold it."""
    needs_seed: bool = False
    """Whether peft changes the base's weights by a random SVD as it loads the adapter. Training seeds that with 0."""
    drops_lm_head: bool = False
    """Whether a scorer's base model comes with an LM head, which must go."""
    stored: StoredQuantization | None = None
    """How the run's base is stored."""
    as_trained: bool = True
    """False if what is loaded has unquantized weights where the run had 4-bit ones."""
    has_4_bit_experts: bool = False
    """Whether the run quantized experts, which transformers can't."""

    @classmethod
    def of(cls, model: PreTrainedModel, base: ModelSource | None = None) -> Self:
        """The loader of this model's export, or with its `base`, that of its adapter."""
        config = model.config.get_text_config()
        # transformers' default attention leaves a soft cap out.
        arguments: dict[str, Any] = (
            {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        )
        drops_lm_head = is_scorer(model) and model.base_model.get_output_embeddings() is not None
        if base is None:
            return cls(_class_of(model), arguments, drops_lm_head=drops_lm_head)
        stored = load_config(base)
        has_grown = config.vocab_size != stored.get_text_config().vocab_size
        if getattr(stored, "tie_word_embeddings", False) and not getattr(model.config, "tie_word_embeddings", True):
            arguments["tie_word_embeddings"] = False  # the base has an LM head of its own, which resizing would discard
        return cls(
            _class_of(model),
            arguments | ({"num_labels": 1} if is_scorer(model) else {}),
            is_adapter=True,
            drops_lm_head=drops_lm_head,
            stored=stored_quantization(base),
            vocabulary=config.vocab_size if has_grown else None,
            pad_token_id=config.pad_token_id if is_scorer(model) else None,
            needs_seed=any(
                "pissa_niter" in str(getattr(each, "init_lora_weights", "")) for each in model.peft_config.values()
            ),
        )

    def code(self, quantization: str | None = None) -> str:
        """Python that loads the export at PATH as `model` and `tokenizer`.

        `quantization` is a call of one of transformers' classes, for an adapter's base.
        """
        name, imports, lines = self.model_class.__name__, [], []
        if self.is_adapter and self.stored:
            quantization = _DEQUANTIZING.get(str(self.stored.settings.get("quant_method")))
        imported = [name, "AutoTokenizer", *([quantization.partition("(")[0]] if quantization else [])]
        if issubclass(self.model_class, PreTrainedModel):
            name, imported[0] = "RewardModel", self.model_class.__bases__[-1].__name__
            imported.append(config := self.model_class.config_class.__name__)
            imports += _OWN_SCORER_IMPORTS
            imports += ["import torch"] * self.drops_lm_head
            settings = {"prefix": self.model_class.base_model_prefix, "more": _WITHOUT_LM_HEAD * self.drops_lm_head}
            lines += ["", _OWN_SCORER.format(family=imported[0], config=config, **settings)]
        imports.insert(0, f"from transformers import {', '.join(sorted(imported))}")
        arguments = [f"{key}={value!r}" for key, value in self.arguments.items()]
        lines.append('tokenizer = AutoTokenizer.from_pretrained("PATH")')
        if not self.is_adapter:
            lines.append(f"""model = {name}.from_pretrained({", ".join(['"PATH"', *arguments])})""")
            return "\n".join([*imports, "", *lines])
        arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision", *arguments]
        arguments += [f"quantization_config={quantization}"] if quantization else []
        lines.append('adapter = PeftConfig.from_pretrained("PATH")')
        lines += [f"base = {name}.from_pretrained(", *(f"    {argument}," for argument in arguments), ")"]
        if self.vocabulary:
            lines.append(f"base.resize_token_embeddings({self.vocabulary}, mean_resizing=False)")
        if self.pad_token_id is not None:
            lines.append(f"base.config.get_text_config().pad_token_id = {self.pad_token_id}")
        if self.needs_seed:
            imports.append("import torch")
            lines.append("torch.manual_seed(0)  # for PiSSA's fast SVD")
        lines.append('model = PeftModel.from_pretrained(base, "PATH")')
        return "\n".join(["from peft import PeftConfig, PeftModel", *dict.fromkeys(imports), "", *lines])

    def load(self, folder: Path, *, deferred: bool = False) -> PreTrainedModel:
        """What `code` loads, with the values that `dtype=float32` would give it, but still in its files' dtypes.

        With `deferred` the blocks' matrices are left unread, and a quantized base is dequantized by instep.
        """
        with quietly(), warnings.catch_warnings(action="ignore"):
            if self.is_adapter:
                return self._load_adapter(folder, deferred)
            return self._load_whole(str(folder), None, deferred)

    def _load_whole(self, location: str, revision: str | None, deferred: bool) -> PreTrainedModel:
        source = ModelSource(location, location, revision)
        if deferred:
            config = transformers.AutoConfig.from_pretrained(
                location, revision=revision, trust_remote_code=False, **self.arguments
            )
            forget_quantization(config)
            model, found = load_deferred(
                self.model_class, source, config=config, attn_implementation=self.arguments.get("attn_implementation")
            )
        else:
            model, found = self.model_class.from_pretrained(
                location, revision=revision, output_loading_info=True, **SAFELY, **self.arguments
            )
        if found["missing_keys"] and not self.is_adapter:
            raise ValueError(f"its files lack {min(found['missing_keys'])}")
        undo_rounding(model, source, read_headers(source))
        return model

    def _load_adapter(self, folder: Path, deferred: bool) -> PreTrainedModel:
        from peft import PeftConfig, PeftModel

        from instep.lm.lora.inject import fill_for_peft

        adapter = PeftConfig.from_pretrained(str(folder))
        base = self._load_whole(str(adapter.base_model_name_or_path), adapter.revision, deferred)
        fill_for_peft(base, adapter)
        if self.vocabulary:
            base.resize_token_embeddings(self.vocabulary, mean_resizing=False)
        if self.pad_token_id is not None:
            base.config.get_text_config().pad_token_id = self.pad_token_id
        for layer in token_layers(base).values():
            layer.float()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = PeftModel.from_pretrained(base, folder, torch_device="cpu", is_trainable=True)
        # peft holds a score head, biases and whole modules in the base's dtype, which has rounded them.
        if narrow := [weight for weight in model.parameters() if weight.requires_grad and weight.itemsize < 4]:
            for weight in narrow:
                weight.data = weight.data.float()
            model.load_adapter(folder, "default", torch_device="cpu")
        return model.get_base_model().eval()


def _class_of(model: PreTrainedModel) -> Any:
    """The Auto class that gives a model of this class. For some multimodal ones, AutoModelForCausalLM does not."""
    for auto, mapping in (
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        (transformers.AutoModelForSequenceClassification, transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING),
    ):
        if mapping.get(type(model.config), None) is type(model):
            return auto
    return type(model)
