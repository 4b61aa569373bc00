"""Each run's best evaluation, and the best run among those whose evaluations compare."""

from collections import defaultdict
from collections.abc import Sequence

from instep.training.best import Best
from instep.workflows.report.runs import RunHistory

_BY_PREFERENCE = ("eval_reward", "eval_accuracy", "eval_loss")
_DECIDE_THE_ROWS = ("columns", "text_rows", "max_length", "overlong", "system_prompt")
_DECIDE_A_SPLIT = ("data", "eval_share", "seed")
_DECIDE_A_REWARD = ("reward", "reward_weights", "eval_reward", "eval_reward_weights", "eval_prompts", "environment")
_DECIDE_ROLLOUTS = ("temperature", "top_k", "top_p", "max_new_tokens", "tools", "max_turns")
_DECIDE_A_LOSS = (
    *("model", "chat_template", "template_args", "add_tokens", "eos_token", "train_on"),
    *("loss", "beta", "margin", "centring", "label_smoothing", "sft_weight", "simpo_gamma"),
    *("desirable_weight", "undesirable_weight"),
    *("teacher", "replies", "reverse_kl", "temperature", "sampling_temperature", "max_new_tokens"),
)


def best_step(run: RunHistory) -> Best | None:
    """The run's best evaluation, by the metric of --keep-best or else the most telling one that it has."""
    # A fit may keep a metric of the user's own, and does not record which way is better.
    kept = None if run.record.command == "fit" else run.record.settings.get("keep_best")
    metric = next((name for name in (kept, *_BY_PREFERENCE) if name in run.curves), None)
    if metric is None:
        return None
    best = Best(metric)
    for step, value in run.curves[metric]:
        best = best.after(step, value)
    return best


def best_runs(runs: Sequence[RunHistory]) -> set[int]:
    """The index of the best run in each set of two or more that measure the same thing on the same rows."""
    rivals: dict[str, dict[int, Best]] = defaultdict(dict)
    for index, run in enumerate(runs):
        if best := best_step(run):
            rivals[_yardstick(run, best)][index] = best
    winners = set()
    for bests in rivals.values():
        if len({best.value for best in bests.values()}) > 1:
            overall = next(iter(bests.values()))
            for best in bests.values():
                overall = overall.after(best.step or 0, best.value or 0.0)
            winners |= {index for index, best in bests.items() if best.value == overall.value}
    return winners


def _yardstick(run: RunHistory, best: Best) -> str:
    """All that must be equal for two runs' figures to compare. Digests stand for the files that settings name."""
    record = run.record
    is_split = "data" in record.settings and not record.settings.get("eval_data")
    names = ["eval_data", *_DECIDE_THE_ROWS, *(_DECIDE_A_SPLIT if is_split else ())]
    names += _DECIDE_A_REWARD if "reward" in best.metric else () if "accuracy" in best.metric else _DECIDE_A_LOSS
    if "reward" in best.metric:
        names += _DECIDE_ROLLOUTS if "reward" in record.settings else ["eval_max_new_tokens"]
    values = [record.contents.get(name, record.settings.get(name)) for name in names]
    return repr([record.command, best.metric, values])
