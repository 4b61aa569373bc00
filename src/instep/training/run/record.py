"""A run's record: what its config.yaml holds."""

import json
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from importlib.metadata import version
from typing import Any, TypeVar

FORMAT = 1
Schema = TypeVar("Schema")


@dataclass(frozen=True)
class Origin:
    """Where a run begins. For a branch, that is another run's checkpoint."""

    run: str | None = None
    step: int = 0
    rows_seen: int = 0


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """A run's settings, and what it resolved them to when it started. All but `settings` is stored under `resolved`."""

    settings: Mapping[str, Any]
    """Each flag's value, as plain JSON. One that an older release lacked is missing, so read them by `settings_as`."""
    command: str
    steps: int
    origin: Origin = Origin()
    contents: Mapping[str, str] = field(default_factory=dict)
    """A digest for each setting that names files. Those may move, but not change."""
    rows: str | None = None
    """A digest of the training rows, as selected and in order."""
    precision: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    findings: Mapping[str, Any] = field(default_factory=dict)
    """What the layers above the loop resolved, which only they understand. They read it by `findings_as`."""

    def settings_as(self, schema: type[Schema]) -> Schema:
        """The recorded values of one config class. Its defaults do what a release without the setting did."""
        return _instance(schema, self.settings)

    def findings_as(self, schema: type[Schema]) -> Schema:
        """The findings that one dataclass declares, with its defaults for those that are missing."""
        return _instance(schema, self.findings)

    def to_stored(self) -> dict[str, Any]:
        """The contents of config.yaml."""
        resolved = {name: value for name, value in asdict(self).items() if name not in ("settings", "findings")}
        return plain({**self.settings, "resolved": {"format": FORMAT, **resolved, **self.findings}})

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "RunRecord":
        """The inverse of `to_stored`. Raises KeyError or TypeError if `stored` is no record."""
        findings = {name: value for name, value in stored["resolved"].items() if name != "format"}
        own = {each.name: findings.pop(each.name) for each in fields(cls) if each.name in findings}
        own["origin"] = Origin(**own.get("origin", {}))
        settings = {name: value for name, value in stored.items() if name != "resolved"}
        return cls(settings=settings, findings=findings, **own)


def plain(value: Any) -> Any:
    """A value as it will be read back from a record, with lists for tuples."""
    return json.loads(json.dumps(value))


def installed_versions(*libraries: str) -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in ("instep", "torch", *libraries)}}


def _instance(schema: Any, values: Mapping[str, Any]) -> Any:
    own = {each.name: values[each.name] for each in fields(schema) if each.name in values}
    return schema(**{name: tuple(value) if isinstance(value, list) else value for name, value in own.items()})
