"""Short ways to read one row, with no tokenizer."""

from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import ExampleReader


def read(row, **columns):
    return ExampleReader(ColumnMap.parse(columns)).read(row)


def read_prompt(row, **columns):
    return ExampleReader(ColumnMap.parse(columns)).read_prompt(row)


def turns(*given, **columns):
    """The messages that these turns are read as."""
    return read({"messages": list(given)}, **columns).main.messages


def text(words, **more):
    return {"type": "text", "text": words, **more}
