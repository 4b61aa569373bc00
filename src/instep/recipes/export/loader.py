"""How a user loads an export with plain transformers and peft: as code for its card, and as a call that does so."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import PreTrainedModel

from instep.lm.hf.loading import load_config, quietly, read_headers, undo_rounding
from instep.lm.hf.score_head import is_scorer
from instep.lm.lora.trainable_tokens import token_layers
from instep.model_source import ModelSource

_OWN_SCORER = """\
class RewardModel(GenericForSequenceClassification, {family}):  # transformers has none for this family
    base_model_prefix = "{prefix}"

    def forward(self, input_ids, **inputs):  # for rows without padding
        return SequenceClassifierOutput(logits=self.score(self.base_model(input_ids)[0][:, -1]))

"""
_OWN_SCORER_IMPORTS = [
    "from transformers.modeling_layers import GenericForSequenceClassification",
    "from transformers.modeling_outputs import SequenceClassifierOutput",
]
_NF4 = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'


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

    @classmethod
    def of(cls, model: PreTrainedModel, base: ModelSource | None = None) -> Self:
        """The loader of this model's export, or with its `base`, that of its adapter."""
        config = model.config.get_text_config()
        # transformers' default attention leaves a soft cap out.
        arguments: dict[str, Any] = (
            {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        )
        if base is None:
            return cls(_class_of(model), arguments)
        stored = load_config(base)
        has_grown = config.vocab_size != stored.get_text_config().vocab_size
        if getattr(stored, "tie_word_embeddings", False) and not getattr(model.config, "tie_word_embeddings", True):
            arguments["tie_word_embeddings"] = False  # the base has an LM head of its own, which resizing would discard
        return cls(
            _class_of(model),
            arguments | ({"num_labels": 1} if is_scorer(model) else {}),
            is_adapter=True,
            vocabulary=config.vocab_size if has_grown else None,
            pad_token_id=config.pad_token_id if is_scorer(model) else None,
            needs_seed=any(
                "pissa_niter" in str(getattr(each, "init_lora_weights", "")) for each in model.peft_config.values()
            ),
        )

    def code(self, *, nf4: bool = False) -> str:
        """Python that loads the export at PATH as `model` and `tokenizer`. `nf4` quantizes an adapter's base."""
        name, imports, lines = self.model_class.__name__, [], []
        imported = [name, "AutoTokenizer", *(["BitsAndBytesConfig"] if nf4 else [])]
        if issubclass(self.model_class, PreTrainedModel):
            name, imported[0] = "RewardModel", self.model_class.__bases__[-1].__name__
            imports += _OWN_SCORER_IMPORTS
            lines += ["", _OWN_SCORER.format(family=imported[0], prefix=self.model_class.base_model_prefix)]
        imports.insert(0, f"from transformers import {', '.join(sorted(imported))}")
        arguments = [f"{key}={value!r}" for key, value in self.arguments.items()]
        lines.append('tokenizer = AutoTokenizer.from_pretrained("PATH")')
        if not self.is_adapter:
            lines.append(f"""model = {name}.from_pretrained({", ".join(['"PATH"', *arguments])})""")
            return "\n".join([*imports, "", *lines])
        arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision", *arguments]
        arguments += [f"quantization_config={_NF4}"] if nf4 else []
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
        return "\n".join(["from peft import PeftConfig, PeftModel", *imports, "", *lines])

    def load(self, folder: Path) -> PreTrainedModel:
        """What `code` loads, with the values that `dtype=float32` would give it, but still in its files' dtypes."""
        with quietly(), warnings.catch_warnings(action="ignore"):
            return self._load_adapter(folder) if self.is_adapter else self._load_whole(str(folder), None)

    def _load_whole(self, location: str, revision: str | None) -> PreTrainedModel:
        safely = {"trust_remote_code": False, "use_kernels": False, "use_safetensors": True}
        model, found = self.model_class.from_pretrained(
            location, revision=revision, output_loading_info=True, **safely, **self.arguments
        )
        if found["missing_keys"] and not self.is_adapter:
            raise ValueError(f"its files lack {min(found['missing_keys'])}")
        source = ModelSource(location, location, revision)
        undo_rounding(model, source, read_headers(source))
        return model

    def _load_adapter(self, folder: Path) -> PreTrainedModel:
        from peft import PeftConfig, PeftModel

        adapter = PeftConfig.from_pretrained(str(folder))
        base = self._load_whole(str(adapter.base_model_name_or_path), adapter.revision)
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
