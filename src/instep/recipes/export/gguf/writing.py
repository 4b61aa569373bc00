"""One GGUF export from start to end: what can be refused is, then the file is written and measured."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from instep.data.chat.model_files import read_settings
from instep.errors import InputError, InstepError
from instep.lm.building import ModelSpec, build_model
from instep.lm.hf.loading import load_config
from instep.lm.record import Prompting
from instep.model_source import ModelSource
from instep.notices import notice
from instep.recipes.export.gap import Gap
from instep.recipes.export.gguf.architecture import Architecture, UnsupportedError
from instep.recipes.export.gguf.converter import check_converter, convert
from instep.recipes.export.gguf.jinja import template_metadata
from instep.recipes.export.gguf.modelfile import modelfile
from instep.recipes.export.gguf.vocabulary import vocabulary_metadata
from instep.recipes.export.measurement import sample_outputs, with_rounding_noise
from instep.recipes.export.sample import Sample

_EPSILON = {"f16": torch.finfo(torch.float16).eps, "q8_0": 1 / 56}
"""For q8_0, that of a float with errors of the same size: it has 127 steps up to the largest of 32 weights."""


class GgufExport:
    """The export of a model that descends from `source`. Making one reads no weights, and refuses what would fail."""

    def __init__(
        self,
        source: ModelSource,
        tokenizer: ModelSource,
        prompting: Prompting,
        stop_ids: Sequence[int],
        converter: Path | None = None,
    ) -> None:
        self._tokenizer, self._prompting, self._stop_ids = prompting.open(tokenizer), prompting, stop_ids
        self._converter, config = converter, load_config(source)
        if converter:
            check_converter(converter, (config.architectures or [config.model_type])[0])
            return
        try:
            size = max(Architecture(config).config.vocab_size, len(self._tokenizer.tokenizer))
            self._vocabulary = vocabulary_metadata(self._tokenizer, size, stop_ids)
        except UnsupportedError as error:
            raise InputError(
                f"instep can't write {source.name} as GGUF by itself, because of {error}. llama.cpp's converter may: "
                "pass --converter llama.cpp/convert_hf_to_gguf.py."
            ) from error
        if importlib.util.find_spec("gguf") is None:
            raise InputError("--format gguf needs the gguf package. Install it with: pip install 'instep[gguf]'")

    def write(self, model: ModelSource, path: Path, kind: Any) -> None:
        """Write the transformers folder as a file of this GGUF type, with its Modelfile."""
        if (config := load_config(model)).get_text_config() is not config:
            notice("The GGUF file holds the language model alone, and so can't see images.")
        if self._converter:
            convert(self._converter, Path(model.location), path, kind)
            notice(
                "llama.cpp's converter wrote the file. It is not measured against the trained model, and holds neither "
                "the run's system prompt nor its template arguments. Serve it, and check it with `instep verify`."
            )
        else:
            self._write_natively(model, path, kind)
        text = modelfile(path.name, self._tokenizer, self._stop_ids, read_settings(model, "generation_config.json"))
        modelfile_of(path).write_text(text, encoding="utf-8")

    def _write_natively(self, model: ModelSource, path: Path, kind: Any) -> None:
        from instep.recipes.export.gguf.tensor_file import write_file

        architecture = Architecture(load_config(model))
        if window := architecture.ignored_window:
            notice(f"llama.cpp ignores this model's sliding window, so the file's context length is that: {window:,}.")
        metadata = {"general.name": path.stem, **architecture.metadata(), **self._vocabulary}
        for key in metadata.keys() & {f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "scores")}:
            metadata[key] = metadata[key][: architecture.config.vocab_size]  # Gemma 3 1B has a token with no row
        metadata |= template_metadata(self._tokenizer, self._prompting.template_args)
        write_file(path, model, architecture, metadata, kind)

    def gap(self, model: ModelSource, own_gap: Gap, path: Path, kind: str, sample: Sample) -> Gap | None:
        """The file's gap to the trained model: that to the fp32 folder that it was written from, plus `own_gap`."""
        if self._converter:
            return None
        from instep.recipes.export.gguf.tensor_file import weights_in

        built = build_model(ModelSpec.of_saved(model), "auto")
        expected = sample_outputs(sample, None, built)
        errors = (sample_outputs(sample, None, built, weights_in(path, Architecture(built.config))) - expected).abs()
        noisy = sample_outputs(sample, None, built, with_rounding_noise(lambda name, own: own, _EPSILON[kind]))
        error = float(errors.mean())
        gap = replace(
            own_gap,
            dtype=kind,
            gap=own_gap.gap + error,
            largest=own_gap.largest + float(errors.max()),
            unquantized_gap=None if own_gap.unquantized_gap is None else own_gap.unquantized_gap + error,
            rounding=float((noisy - expected).abs().mean()),
            from_untrained=torch.inf,  # the folder has been held against the untrained model
        )
        if fault := gap.fault():
            raise InstepError(
                f"The GGUF file is not the model that was trained: {fault}. Nothing was exported. "
                "`instep export --no-check` writes it all the same."
            )
        if kind == "q8_0" and error > gap.training / 2:
            notice(
                f"q8_0 has moved the model ({error:.2g}) about as far as training did ({gap.training:.2g}), "
                "or further. --gguf-type f16 rounds less."
            )
        return gap


def modelfile_of(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(".gguf") + ".Modelfile")
