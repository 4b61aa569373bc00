"""Settings that an upgrade has made a run's command state otherwise, and that must not keep the run from resuming."""

from dataclasses import replace

from instep.config.values import literal
from instep.data.schema.columns import ColumnMap
from instep.notices import notice
from instep.recipes.config import RecipeConfig
from instep.text import printable
from instep.training.run.record import RunRecord


def with_recorded_texts(config: RecipeConfig, own: RunRecord) -> RecipeConfig:
    """The config with the template arguments that the run took as text, as release 0.1.0 took `enable_thinking=no`."""
    given = config.template_args
    texts = {
        name: text
        for name, text in own.settings.get("template_args", {}).items()
        if isinstance(text, str) and name in given and text != given[name] == literal(text)
    }
    for name, text in texts.items():
        words = f"This run began with the text {text!r} for --template-args {name}, and keeps it."
        notice(printable(f"{words} A new run would get {given[name]}."))
    return replace(config, template_args=given | texts)


def restated_settings(config: RecipeConfig, own: RunRecord) -> tuple[str, ...]:
    """The settings that may differ from the record's, since they only ask for what its release did unasked."""
    is_released = "model_files" not in own.findings
    before, now = ColumnMap.parse(own.settings.get("columns", {})), ColumnMap.parse(config.columns)
    return ("columns",) if is_released and now.without_waivers() == before else ()
