"""The settings of `instep export`. Needs no torch."""

from dataclasses import dataclass
from typing import Literal

from instep.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Write a model from one of a run's checkpoints. The run's job may still be going."""

    run: str
    """The run's folder."""
    step: str | None = None
    """A step's number, or `best`. By default the newest checkpoint, or for GGUF the best if the run keeps one."""
    out: str | None = None
    """Where to write the model. By default RUN/exports/step-N."""
    model: str | None = None
    """The model that the run began with, if its folder has moved."""
    merge: bool = True
    """For a LoRA run, write the merged model with the adapter in its `adapter` folder; otherwise the adapter alone."""
    merge_into: Literal["original", "quantized"] | None = None
    """For a QLoRA run, merge into the base's own weights, or into the dequantized 4-bit ones, which gives exactly the
    model that trained. By default as the run says."""
    average: bool = False
    """Write the moving average of the weights, if the run keeps one."""
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """The dtype of the model's weights. By default its source's. fp32 rounds nothing."""
    check: bool = True
    """Measure the export against the trained model, and write nothing if it is not that model."""
    processes: int | None = None
    """Processes on this machine, which divide the work among them. They need no device. By default one."""
    format: Literal["transformers", "gguf"] = "transformers"
    """A folder for transformers and vLLM, or one file for llama.cpp with a Modelfile for Ollama."""
    gguf_type: Literal["f16", "q8_0"] | None = None
    """How a GGUF file holds its matrices. By default f16."""
    converter: str | None = None
    """llama.cpp's convert_hf_to_gguf.py, to run for a model that instep can't write as GGUF by itself."""
    push_to_hub: str | None = None
    """Also upload the export to this repository on the Hugging Face Hub, as in: user/name"""
    public: bool = False
    """Let everyone see that repository. By default it is private."""

    def __post_init__(self) -> None:
        if self.public and self.push_to_hub is None:
            raise InputError("--public is for a push to the Hub. Add --push-to-hub user/name.")
        if self.format != "gguf":
            if self.gguf_type or self.converter:
                raise InputError(f"{'--converter' if self.converter else '--gguf-type'} needs --format gguf.")
            if (self.out or "").endswith(".gguf"):
                raise InputError(f"--out {self.out} would be a transformers folder. Add --format gguf.")
        elif not self.out:
            raise InputError("--format gguf needs a file to write, as in --out model.gguf.")
        elif self.dtype:
            raise InputError("--dtype is for a transformers folder. A GGUF file takes --gguf-type f16 or q8_0.")
        elif not self.merge or self.processes:
            given = "--processes" if self.merge else "--no-merge"
            raise InputError(f"A GGUF file is a whole model, written by one process. Leave {given} out.")
