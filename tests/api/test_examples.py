import difflib
import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tests.api.toys import column
from tests.tiny import pairs, read_metrics, write_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def script(world, name, *arguments):
    """What it prints, and the model that it leaves."""
    with patch.object(sys, "argv", [name, *map(str, arguments)]), redirect_stdout(io.StringIO()) as printed:
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    if "world" in variables:
        variables["world"].close()
    return printed.getvalue(), variables["model"]


def test_the_digits_classifier_learns_the_same_on_one_process_and_on_three(tmp_path, ranks):
    for size in (1, 3):
        printed, _ = ranks(size).run(script, "digits.py", "--epochs", 2, "--out", tmp_path / str(size))[0]
        assert float(re.findall(r"F1 (\S+)", printed)[0]) > 0.9
    one, three = read_metrics(tmp_path / "1"), read_metrics(tmp_path / "3")
    assert column(three, "loss") == pytest.approx(column(one, "loss"), rel=1e-4)
    assert column(three, "eval_f1") == column(one, "eval_f1")
    torch.testing.assert_close(*(load_file(tmp_path / size / "model/model.safetensors") for size in "13"))


def test_a_plain_loop_changes_in_under_ten_lines_and_keeps_its_result(ranks):
    texts = [(EXAMPLES / name).read_text().splitlines() for name in ("loop_before.py", "loop_after.py")]
    edits = [edit for edit in difflib.SequenceMatcher(None, *texts).get_opcodes() if edit[0] != "equal"]
    assert sum(max(old_end - old, new_end - new) for _, old, old_end, new, new_end in edits) < 10
    ((printed, before),) = ranks(1).run(script, "loop_before.py")
    assert float(printed.split()[1]) > 0.9
    for said, after in ranks(3).run(script, "loop_after.py"):
        assert said == printed
        torch.testing.assert_close(after.state_dict(), before.state_dict())


def test_a_preference_loss_is_added_in_under_fifty_lines(tmp_path, tiny, ranks):
    assert len((EXAMPLES / "simpo.py").read_text().splitlines()) < 50
    ranks(1).run(script, "simpo.py", tiny, write_rows(tmp_path / "pairs.jsonl", pairs(8)), tmp_path / "run")
    (line,) = read_metrics(tmp_path / "run")
    assert line["grad_norm"] > 0 and line["loss"] != pytest.approx(0.6931, abs=0.01)  # where DPO's own loss starts
