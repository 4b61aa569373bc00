"""The balance of desirable and undesirable replies that KTO needs."""

from instep.data.tokenized.dataset import Rows
from instep.errors import InputError
from instep.notices import notice
from instep.recipes.config import KtoConfig

_MOST_UNEVEN = 1.5
"""Of the two kinds' total weights. The paper advises 1 to 4/3 in favour of the desirable ones."""


def check_balance(config: KtoConfig, rows: Rows) -> None:
    """Refuse data with one kind of reply, which mostly means misread labels, and give advice on lopsided data."""
    bad = int(rows.column("undesirable").sum())
    counts = {"desirable": len(rows) - bad, "undesirable": bad}
    weights = {"desirable": config.desirable_weight, "undesirable": config.undesirable_weight}
    totals = {kind: counts[kind] * weights[kind] for kind in counts}
    light, heavy = sorted(totals, key=totals.__getitem__)
    for kind in counts:
        if not counts[kind] and weights[kind]:
            raise InputError(
                f"None of the {len(rows):,} training replies is labelled as {kind}. If the labels were misread, name "
                f"their values with --columns label=COLUMN good=VALUE bad=VALUE. To train without such replies, pass "
                f"--{kind}-weight 0."
            )
    if not totals[heavy]:
        raise InputError("Every training reply is of the kind that has the weight 0, so there is nothing to learn.")
    text = f"Of the training replies, {counts['desirable']:,} are desirable and {bad:,} undesirable."
    if totals[light] and totals[heavy] > _MOST_UNEVEN * totals[light]:
        even = totals[heavy] / counts[light]
        text += f" The {heavy} ones outweigh the others. To balance them, pass --{light}-weight {even:.3g}."
    notice(text)


def check_margin(config: KtoConfig, held_out: Rows) -> None:
    if config.keep_best == "eval_margin" and held_out.column("undesirable").sum() in (0, len(held_out)):
        raise InputError(
            "--keep-best eval_margin compares desirable replies with undesirable ones, but those that are held out are "
            "all of one kind. Hold out more, or watch eval_loss."
        )
