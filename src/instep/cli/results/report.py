"""`instep report`: one HTML page about runs."""

from dataclasses import dataclass
from pathlib import Path

from instep.config import parser
from instep.console.messages import show
from instep.errors import InputError
from instep.ledger import refuse_foreign_file, write_output


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """Write one HTML page with the curves, settings, speed and sample replies of runs. They may still be going."""

    runs: tuple[str, ...]
    """Run folders, or folders of them, such as a pipeline's."""
    out: str = "report.html"
    """The page to write."""
    samples: tuple[str, ...] = ()
    """Files of replies to show as well, as `instep compare --out` writes them."""


def main(argv: list[str]) -> int:
    config = parser.parse(ReportConfig, argv, command="report", positional=("runs",))
    out = Path(config.out).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {config.out} is no name for a web page. Let it end in .html.")
    from instep.workflows.report.page import is_report, page
    from instep.workflows.report.runs import comparisons_in, read_runs, read_samples

    refuse_foreign_file(out, "a report", is_report)
    replies = {name: read_samples(Path(name).expanduser()) for name in config.samples}
    if empty := [name for name, samples in replies.items() if not samples]:
        raise InputError(f"--samples {empty[0]} has no JSON line with a prompt and a reply.")
    text = page(read_runs(config.runs), comparisons_in(config.runs) | replies)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_output(out, text)
    except OSError as error:
        raise InputError(f"Can't write the report to {out}: {error.strerror}.") from error
    show(f"Wrote {out}")
    return 0
