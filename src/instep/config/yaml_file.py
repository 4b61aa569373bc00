"""A config file as YAML nodes, which keep each scalar as text, so that `1e-5`, `007` and `no` mean what flags do."""

import re
import typing
from pathlib import Path
from types import NoneType
from typing import Any

import yaml
from yaml.resolver import Resolver

from instep.charset import read_text
from instep.config import values
from instep.errors import InputError

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("map", "seq", "str", "null", "bool", "int", "float", "timestamp", "value")}


class _Literals(Resolver):
    """Knows the literals that PyYAML takes for text, such as 1e-5. Quoted, they stay text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_literal = tag == _TAG + "str" and implicit[0] and values.literal(value) != value
        return _TAG + "value" if is_literal else tag


class _Loader(yaml.SafeLoader, _Literals):
    pass


class _Dumper(yaml.SafeDumper, _Literals):
    pass


def dump(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def compose(path: Path) -> yaml.MappingNode:
    """The file's settings, within the limits of size and depth."""
    text = read_text(path, values.MAX_MEGABYTES)
    is_record = re.search("^resolved:", text, re.MULTILINE)  # A run wrote it, with PyYAML's idea of what needs quotes.
    try:
        document = yaml.compose(text, Loader=yaml.SafeLoader if is_record else _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{where}: the config is not valid YAML ({getattr(error, 'problem', error)}).") from error
    if document is None:
        return yaml.MappingNode(_TAG + "map", [])
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path}: a config is a list of `name: value` lines, such as `batch_size: 32`.")
    values.check_size(document, f"The config {path}", _contents)
    return document


def _contents(node: yaml.Node) -> Any:
    return [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value


def entries(node: yaml.MappingNode, where: str) -> list[tuple[Any, Any]]:
    """A mapping's names and values, after those that `<<` merges in and that it does not set itself."""
    own = [(key, value) for key, value in node.value if key.tag != _TAG + "merge"]
    if not all(isinstance(key, yaml.ScalarNode) for key, _ in own):
        raise InputError(f"{where}: YAML reads a name in brackets or braces as a collection. Put it in quotes.")
    taken = {key.value for key, _ in own}
    merged = []
    for sources in (value for key, value in node.value if key.tag == _TAG + "merge"):
        for source in sources.value if isinstance(sources, yaml.SequenceNode) else [sources]:
            if not isinstance(source, yaml.MappingNode):
                raise InputError(f"{where}: `<<` merges `name: value` lines, as in `<<: *common`, and nothing else.")
            new = [(key, value) for key, value in entries(source, where) if key.value not in taken]
            taken.update(key.value for key, _ in new)
            merged += new
    return merged + own


def from_node(node: yaml.Node, hint: Any, where: str) -> Any:
    """A node's value as the type `hint`, converted as a flag's would be."""
    if node.tag == _TAG + "null":
        if NoneType in typing.get_args(hint):
            return None
        raise InputError(f"{where} has no value. Give it one, or remove the line.")
    if isinstance(node, yaml.ScalarNode):
        return values.convert(node.value, hint, where)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return values.convert([item.value for item in node.value], hint, where)
    if isinstance(node, yaml.MappingNode) and values.takes_pairs(hint):
        return _untyped(node, values.keeps_text(hint), where)
    raise InputError(f"{where} can't be nested like this. Write it as you would write the flag's value.")


def _untyped(node: yaml.Node, keeps_text: bool, where: str) -> Any:
    if node.tag not in _PLAIN_TAGS:
        raise InputError(f"{where} holds a value that is not valid YAML of the plain kind.")
    if isinstance(node, yaml.SequenceNode):
        return [_untyped(item, keeps_text, where) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping = {}
        for key, value in entries(node, where):
            if key.value in mapping:
                raise InputError(f"{where} has two lines for {key.value}. Keep one of the two.")
            mapping[key.value] = _untyped(value, keeps_text, where)
        return mapping
    if keeps_text or node.tag == _TAG + "str":
        return node.value
    return None if node.tag == _TAG + "null" else values.literal(node.value)
