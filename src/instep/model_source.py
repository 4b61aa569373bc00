"""What `--model` names: a hub model, a transformers folder or a run folder. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from instep.errors import InputError
from instep.text import suggestion


@dataclass(frozen=True)
class ModelSource:
    name: str
    """As the user gave it."""
    location: str
    """What transformers' `from_pretrained` takes."""
    revision: str | None = None
    """The hub's commit, so that every file and every rank gets the same one. None for a folder."""


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Check that the model exists, fetching no more than its config."""
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelSource(name, str(_model_folder(name, path)))
    if path.exists():
        raise InputError(f"{name} is a file, but a model is a folder. Pass the folder that holds config.json.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or ("/" in name and path.parent.is_dir()):
        neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
        raise InputError(f"There is no model folder {name}.{suggestion(str(path), neighbours)}")
    return ModelSource(name, name, _hub_revision(name, revision))


def _model_folder(name: str, path: Path) -> Path:
    for folder in (path, path / "model"):
        if (folder / "config.json").is_file():
            return folder
    if (path / "config.yaml").is_file():
        raise InputError(
            f"The run in {name} has no model yet. Let it finish, or run `instep export {name}` and name the folder "
            "that it writes."
        )
    raise InputError(f"{name} holds no config.json, so it is neither a transformers model nor a run folder.")


def _hub_revision(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download

    try:
        config = hf_hub_download(name, "config.json", revision=revision)
    except (OSError, ValueError) as error:
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise InputError(
            f"Model {name!r} is not a folder here, and the Hugging Face Hub did not provide it ({reason.strip()}). "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from error
    return Path(config).parent.name
