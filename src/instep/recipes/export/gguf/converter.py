"""llama.cpp's own converter, for the models that instep does not write itself."""

import subprocess
import sys
from pathlib import Path

from instep.errors import InputError, InstepError
from instep.text import printable


def check_converter(script: Path, model_class: str) -> None:
    """Refuse a converter that does not start, or does not know the class of model."""
    listing = _run(script, "--print-supported-models")
    if listing.returncode:
        raise InputError(
            f"--converter {script} does not run in instep's environment: {_last_line(listing)} It is "
            "convert_hf_to_gguf.py in llama.cpp's source, and needs `pip install sentencepiece`."
        )
    if model_class not in listing.stdout.split():
        raise InputError(f"{script} does not convert {model_class}. A newer llama.cpp may.")


def convert(script: Path, folder: Path, path: Path, kind: str) -> None:
    finished = _run(script, str(folder), "--outfile", str(path), "--outtype", kind)
    if finished.returncode or not path.is_file():
        raise InstepError(f"{script} failed, and nothing was exported: {_last_line(finished)}")


def _run(script: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    # Its own requirements ask for a release of transformers that can't read what this one writes.
    command = [sys.executable, str(script), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")


def _last_line(finished: subprocess.CompletedProcess[str]) -> str:
    return printable(finished.stdout.strip().rpartition("\n")[2][:300]).rstrip(".") + "."
