"""The option parser: flags, help and YAML, all from one frozen dataclass.

YAML scalars are kept as text and converted as flags are, so `007` and `no` mean the same in both. The libraries that
parse into dataclasses let YAML type them first.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import shutil
import sys
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from instep.config import values
from instep.config.hints import hint
from instep.errors import InputError
from instep.text import flag

Config = TypeVar("Config")
Inherited = Callable[[Mapping[str, Any]], Path | None]
_REQUIRED = dataclasses.MISSING


class _WholeWords(argparse.HelpFormatter):
    """argparse's own help breaks a line at any hyphen, even that of a flag."""

    def start_section(self, heading: str | None) -> None:
        super().start_section(heading and self._fill_text(heading, shutil.get_terminal_size().columns - 2, ""))

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False, break_long_words=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(indent + line for line in self._split_lines(text, width - len(indent)))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A config's field, as a user sees it."""

    name: str
    hint: Any
    default: Any
    """`dataclasses.MISSING` if it is required."""
    help: str


def settings_of(config_class: type) -> list[Setting]:
    """A config's settings: the required ones, and then the others as the help has them."""
    fields, types = _declared(config_class)
    docs: dict[str, str] = {}
    for owner in filter(dataclasses.is_dataclass, config_class.__mro__):
        docs |= {name: words for name, words in _field_docs(owner).items() if name in fields and name not in docs}
    settings = [Setting(name, types[name], _default(fields[name]), words) for name, words in docs.items()]
    return sorted(settings, key=lambda setting: setting.default is not _REQUIRED)


def parse(
    config_class: type[Config],
    argv: Sequence[str],
    *,
    command: str,
    positional: Sequence[str] = (),
    inherited: Inherited | None = None,
) -> Config:
    """A config from the command line.

    Flags win over `--config`, which wins over the file that `inherited` names, which wins over the defaults.
    """
    fields, types = _declared(config_class)
    parser = _parser(config_class, command, positional)
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        word, *others = (word.split("=")[0] for word in unknown)
        known = [*map(flag, fields), "--config", "--print-config", "--help"]
        advice = hint([word, *(other for other in others if other.startswith("--"))], known)
        advice = advice or f" See instep {command} --help."
        raise InputError(f"instep {command} has no {'flag' if word.startswith('-') else 'use for'} {word}.{advice}")

    prints_config = vars(namespace).pop("print_config")
    given = {name: text for name, text in vars(namespace).items() if text not in (None, [])}
    file = given.pop("config", None)
    flags = {}
    for name, text in given.items():
        if section := fields[name].metadata.get("section"):
            flags[name] = _section_from_pairs(section, text, flag(name))
        else:
            flags[name] = values.convert(text, types[name], flag(name))
    settings, missing = _layered(config_class, flags, file, inherited)
    if prints_config:
        _print_config(config_class, settings, missing)
        parser.exit()
    if missing:
        names = " and ".join(name.upper() if name in positional else flag(name) for name in missing)
        raise InputError(f"instep {command} needs {names}. See instep {command} --help.")
    return config_class(**settings)


def from_keywords(
    config_class: type[Config], keywords: Mapping[str, Any], *, call: str, inherited: Inherited | None = None
) -> Config:
    """A config from a Python call's keywords, layered as in `parse`. The keyword `config` names the file."""
    given = _from_python(config_class, {name: value for name, value in keywords.items() if name != "config"}, call)
    settings, missing = _layered(config_class, given, keywords.get("config"), inherited)
    if missing:
        raise InputError(f"{call} was called without {' and '.join(f'{name}=' for name in missing)}.")
    return config_class(**settings)


def _from_python(config_class: type, keywords: Mapping[str, Any], call: str) -> dict[str, Any]:
    fields, types = _declared(config_class)
    if unknown := [name for name in keywords if name not in fields]:
        raise InputError(f"{call} has no setting {unknown[0]!r}.{hint(unknown, fields)}")
    given = {}
    for name, value in keywords.items():
        if (section := fields[name].metadata.get("section")) and isinstance(value, Mapping):
            given[name] = _from_python(section, value, f"{call}'s {name}")
        elif callable(value) and fields[name].metadata.get("takes_function"):
            given[name] = value
        else:
            given[name] = values.from_python(value, types[name], name)
    return given


def _section_from_pairs(section: type, pairs: Sequence[str], where: str) -> dict[str, Any]:
    """The settings of a section (a field that holds another config), as in: --sft epochs=2 data=a data=b"""
    _, types = _declared(section)
    texts: dict[str, list[str]] = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise InputError(f"{where} takes settings as NAME=VALUE, not {pair!r}. Repeat a name for several values.")
        name = key.replace("-", "_")
        if name not in types:
            raise InputError(f"{where} can't set {key!r}.{hint([name], types)}")
        texts.setdefault(name, []).append(text)
    return {
        name: values.convert(given if len(given) > 1 else given[0], types[name], f"{where} {name}")
        for name, given in texts.items()
    }


def _declared(config_class: type) -> tuple[dict[str, dataclasses.Field], dict[str, Any]]:
    """The fields that can be set, and their types."""
    fields = {field.name: field for field in dataclasses.fields(config_class) if field.init}
    hints = typing.get_type_hints(config_class)
    return fields, {name: hints[name] for name in fields}


def _layered(
    config_class: type, given: dict[str, Any], file: str | None, inherited: Inherited | None
) -> tuple[dict[str, Any], list[str]]:
    """The settings from all sources, and the required ones that none of them has."""
    fields, _ = _declared(config_class)
    settings = _overridden(_read_yaml(Path(file), config_class, given) if file else {}, given, config_class)
    if inherited and (parent := inherited(settings)):
        recorded = _without_outdated(_read_yaml(parent, config_class, {}), settings, config_class)
        kept = {name: value for name, value in recorded.items() if fields[name].metadata.get("inherited", True)}
        settings = _overridden(kept, settings, config_class)
    return settings, [name for name, field in fields.items() if name not in settings and _default(field) is _REQUIRED]


def _without_outdated(recorded: Mapping[str, Any], given: Mapping[str, Any], config_class: type) -> dict[str, Any]:
    fields, _ = _declared(config_class)
    changed = {name for name, value in given.items() if value != recorded.get(name, _default(fields[name]))}
    outdated = {name for name in recorded if _is_outdated(fields[name].metadata, changed, recorded, given)}
    return {name: value for name, value in recorded.items() if name not in outdated}


def _is_outdated(
    metadata: Mapping[str, Any], changed: set[str], recorded: Mapping[str, Any], settings: Mapping[str, Any]
) -> bool:
    """Whether a recorded setting is worked out anew, since its default `follows` one that has changed.

    One that also has a `default_for` that setting's values is kept where both values give the same.
    """
    if (followed := metadata.get("follows")) not in changed:
        return False
    default_for = metadata.get("default_for")
    return default_for is None or default_for(recorded.get(followed)) != default_for(settings[followed])


def _print_config(config_class: type, settings: Mapping[str, Any], missing: Sequence[str]) -> None:
    """Print YAML that `--config` reads. What is required and not given yet is left as a comment."""
    from instep.config import yaml_file

    if not missing:
        config_class(**settings)  # for its checks
    fields, _ = _declared(config_class)
    for name, field in fields.items():
        if name in missing:
            print(f"# {name.rstrip('_')}: (required)")
        else:
            value = json.loads(json.dumps(settings.get(name, _default(field)), default=str))
            print(yaml_file.dump({name.rstrip("_"): value}), end="")


def _overridden(lower: dict[str, Any], higher: dict[str, Any], config_class: type) -> dict[str, Any]:
    """`lower` updated by `higher`. Setting one of two alternatives, such as steps and epochs, unsets the other."""
    fields, _ = _declared(config_class)
    displaced = {fields[name].metadata.get("instead_of") for name in higher}
    merged = {name: value for name, value in lower.items() if name not in displaced} | higher
    for name in lower.keys() & higher.keys():
        if section := fields[name].metadata.get("section"):
            merged[name] = _overridden(lower[name], higher[name], section)
    return merged


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _parser(config_class: type, command: str, positional: Sequence[str]) -> _Parser:
    pending, types = _declared(config_class)
    parser = _Parser(prog=f"instep {command}", description=inspect.getdoc(config_class), allow_abbrev=False)
    parser.formatter_class = _WholeWords
    parser.usage = " ".join(["%(prog)s", *(name.upper() for name in positional), "[options]"])
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings. Flags override it.")
    parser.add_argument("--print-config", action="store_true", help="Print the settings as such a file, and stop.")
    for owner in filter(dataclasses.is_dataclass, config_class.__mro__):
        title = "settings" if owner is config_class else (inspect.getdoc(owner) or "").splitlines()[0].rstrip(".")
        group = parser.add_argument_group(title)
        for name, words in _field_docs(owner).items():
            if (field := pending.pop(name, None)) is None:
                continue
            options: dict[str, Any] = {"help": _help(words, _default(field)), "default": None}
            several = values.takes_several(types[name])
            if name in positional:
                group.add_argument(name, nargs="*" if several else "?", metavar=name.upper(), **options)
            elif types[name] in (bool, bool | None):
                group.add_argument(flag(name), dest=name, action=argparse.BooleanOptionalAction, **options)
            else:
                options |= {"nargs": "+", "action": "extend"} if several else {}
                group.add_argument(flag(name), dest=name, metavar=values.placeholder(types[name]), **options)
    return parser


def _help(words: str, default: Any) -> str:
    if default is _REQUIRED:
        words += " (required)"
    elif default is not False and default not in (None, (), {}, ""):
        words += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
    return words.replace("%", "%%")


def _field_docs(owner: type) -> dict[str, str]:
    """The string under each field that this class itself declares. Python keeps those only in the source."""
    docs = dict.fromkeys(inspect.get_annotations(owner), "")
    for statement, following in pairwise(_classes_in(owner.__module__)[owner.__name__].body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(words))):
                docs[name] = " ".join(words.split())
    return docs


@cache
def _classes_in(module: str) -> dict[str, ast.ClassDef]:
    """A module's classes as syntax trees. `inspect` would parse the file again for each, which slows the help."""
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def _read_yaml(path: Path, config_class: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's settings. If a run wrote it, without those that the `given` ones outdate."""
    from instep.config import yaml_file

    found = _from_yaml(document := yaml_file.compose(path), config_class, path)
    is_record = any(_spelling(key) == "resolved" for key, _ in yaml_file.entries(document, str(path)))
    return _without_outdated(found, given, config_class) if is_record else found


def _from_yaml(document: Any, config_class: type, path: Path) -> dict[str, Any]:
    from instep.config import yaml_file

    fields, types = _declared(config_class)
    names = {name.rstrip("_"): name for name in types}
    # Under `resolved` is what a run recorded about itself. Skipping it lets a run's config.yaml be used again.
    entries = [(key, node) for key, node in yaml_file.entries(document, str(path)) if _spelling(key) != "resolved"]
    if unknown := [key for key, _ in entries if _spelling(key) not in names]:
        first, advice = unknown[0], hint(list(map(_spelling, unknown)), names)
        raise InputError(f"{path}, line {first.start_mark.line + 1}: there is no setting {first.value!r}.{advice}")
    settings: dict[str, Any] = {}
    for key, node in entries:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = names[_spelling(key)]
        if name in settings:
            raise InputError(f"{where}: {key.value} is set a second time. Keep one of the two.")
        if not (section := fields[name].metadata.get("section")):
            settings[name] = yaml_file.from_node(node, types[name], f"{where}: {key.value}")
        elif node.id == "mapping":
            settings[name] = _from_yaml(node, section, path)
        elif not node.tag.endswith(":null"):
            raise InputError(f"{where}: {key.value} holds settings of its own, each on an indented line below it.")
    return settings


def _spelling(key: Any) -> str:
    return str(key.value).strip().replace("-", "_")
