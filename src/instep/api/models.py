"""The models and the tokenizer among a call's keywords: folders for them, and the trained weights back in them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from instep.api.signatures import MODEL_SETTINGS
from instep.files import user_cache
from instep.model_source import find_model
from instep.recipes.lora_config import LoraConfig
from instep.training.run.folder import visible_names

_REWARDS = ("reward", "eval_reward")


@dataclass(frozen=True)
class _Training:
    """The call that last trained a model in memory."""

    out: Path
    source: str
    """The folder that stood for the model as that run found it."""
    result: Path
    """The export that the model was given, and below the state of its files then."""
    stamps: dict[str, int]
    model_digest: str
    tokenizer_digest: str | None

    def left(self, model: nn.Module, tokenizer: Any) -> bool:
        """Whether the model, and the tokenizer if there is one, are still as this call left them."""
        from instep.lm.objects.identity import model_digest, tokenizer_digest

        is_same_tokenizer = tokenizer is None or tokenizer_digest(tokenizer) == self.tokenizer_digest
        return is_same_tokenizer and model_digest(model) == self.model_digest


_trained: WeakKeyDictionary[nn.Module, _Training] = WeakKeyDictionary()
"""By the transformers model, which stays the same when peft wraps or unwraps it."""


class ModelsInMemory:
    """A call's keywords, some of which may be models. Copies of those go into `scratch`, or else into the cache."""

    def __init__(self, keywords: Mapping[str, Any], tokenizer: Any, scratch: Path | None = None) -> None:
        self._keywords, self._tokenizer, self._scratch = keywords, tokenizer, scratch
        self._model = keywords.get("model") if isinstance(keywords.get("model"), nn.Module) else None

    def config(self, read: Callable[[Mapping[str, Any]], Any]) -> Any:
        """The config that `read` makes, with a folder for each model. A wrong setting is found before any is copied."""
        stand_ins = self._replaced(lambda name, model: "in memory")
        config = read({**self._keywords, **stand_ins})
        if not stand_ins and self._tokenizer is None:
            return config
        folders = self._replaced(lambda name, model: self._folder(name, model, config))
        if self._model is None and self._tokenizer is not None:
            folders["model"] = self._folder("model", config.model, config)
        return read({**self._keywords, **folders})

    def take_result(self, result: Path, config: Any) -> None:
        """Give the model in memory, if there is one, the weights that the run has exported."""
        if self._model is None:
            return
        from instep.lm.objects.identity import model_digest, tokenizer_digest, unwrapped
        from instep.lm.objects.trained import load_trained

        model, tokenizer = self._model, self._tokenizer
        if folder := load_trained(model, tokenizer, result.resolve()):
            digests = model_digest(model), None if tokenizer is None else tokenizer_digest(tokenizer)
            _trained[unwrapped(model)] = _Training(_folder_of(config), config.model, folder, _stamps(folder), *digests)

    def _replaced(self, name_for: Callable[[str, nn.Module], str]) -> dict[str, Any]:
        """The keywords that hold models, with a name in place of each."""
        replaced = {}
        for name in self._keywords.keys() & MODEL_SETTINGS:
            given = self._keywords[name]
            listed = given if isinstance(given, list | tuple) else [given]
            if any(_is_model(name, each) for each in listed):
                names = [name_for(name, each) if _is_model(name, each) else each for each in listed]
                replaced[name] = names if listed is given else names[0]
        return replaced

    def _folder(self, name: str, model: nn.Module | str, config: Any) -> str:
        from instep.lm.objects.checks import check_model, check_trained_parameters
        from instep.lm.objects.folders import ModelFolders
        from instep.lm.objects.identity import unwrapped

        out = _folder_of(config) if name == "model" and isinstance(config, LoraConfig) else None  # where it trains
        home = self._scratch or user_cache() / "models"
        folders = ModelFolders(home, getattr(config, "seed", 0), out, is_temporary=self._scratch is not None)
        if isinstance(model, str):
            return folders.with_tokenizer(find_model(model), self._tokenizer)
        check_model(model)
        if out:
            check_trained_parameters(model)
        tokenizer = self._tokenizer if name == "model" else None
        last = _trained.get(unwrapped(model))
        if last and last.left(model, tokenizer):
            if last.out != out and last.stamps == _stamps(last.result):
                return str(last.result)
            # The same call again is the same run, although the model now has that run's weights.
            if last.out == out and not config.start_over and visible_names(last.out):
                return last.source
        origin = str(last.result) if last else None
        return folders.folder_for(model, origin, tokenizer, spare_tokenizer=self._tokenizer)


def _is_model(setting: str, value: Any) -> bool:
    """Whether a value stands for a model. As a reward, a module of the user's own is a function."""
    return isinstance(value, nn.Module) and (setting not in _REWARDS or hasattr(value, "save_pretrained"))


def _folder_of(config: Any) -> Path:
    return Path(config.out).expanduser().resolve()


def _stamps(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("[!.]*")}
