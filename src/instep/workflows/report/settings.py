"""The runs' settings, and those in which they differ."""

from collections.abc import Sequence

from instep.training.run.record import RunRecord
from instep.workflows.report.markup import Html, joined, run_name, shown, table, tag
from instep.workflows.report.runs import RunHistory


def differing_settings(run: RunHistory, runs: Sequence[RunHistory]) -> dict[str, str]:
    """The run's values of the settings that vary among the runs of its command. Another command's differ in most."""
    alike = [other.record.settings for other in runs if other.record.command == run.record.command]
    return {
        name: shown(value, limit=60)
        for name, value in run.record.settings.items()
        if name != "out" and any(settings.get(name, value) != value for settings in alike)
    }


def settings_tables(runs: Sequence[RunHistory]) -> Html:
    settings = [_flattened(run.record) for run in runs]
    names = dict.fromkeys(name for own in settings for name in own)
    rows = [[name, *(own.get(name, "") for own in settings)] for name in names]
    heads = ["setting", *(run_name(index, run) for index, run in enumerate(runs))]
    if len(runs) == 1:
        return joined([tag("h2", "Settings"), table(heads, [row for row in rows if row[1]])])
    differing = [row for row in rows if len(set(row[1:])) > 1 and row[0] != "out"]
    same = [row[:2] for row in rows if len(set(row[1:])) == 1 and row[1]]
    differences = table(heads, differing) if differing else tag("p", "None.")
    folded = tag("details", tag("summary", "Settings that are the same"), table(["setting", "value"], same))
    return joined([tag("h2", "Settings that differ"), differences, folded])


def _flattened(record: RunRecord) -> dict[str, str]:
    """A run's settings as text, with digests, since two runs may have read different contents under one name."""
    found = {**record.settings, "precision used": record.precision, "model revision": record.findings.get("revision")}
    found |= {f"{name} digest": str(digest or "")[:12] for name, digest in record.contents.items()}
    found |= {f"{name} version": version for name, version in record.versions.items()}
    return {name: shown(value) for name, value in found.items()}
