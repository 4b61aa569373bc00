"""On a terminal no line is left for it to break inside a word. Files get whole lines."""

import io
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from instep.cli.main import run
from instep.console.messages import say
from instep.console.progress import showing_progress
from instep.console.wrapping import StreamedText, wrapped

WIDTH = 60
STEP = {"step": 1, "tokens": 900, "seconds": 3, "loss": 0.0, "reward": 0.75, "reward_std": 0.1, "kl": 0.5}
STEP |= {
    "reward/number": 0.5,
    "reward/brevity": 0.25,
    "reward/brevity/words": 9,
    "reply_length": 31,
    "flat_groups": 0.25,
}
FIGURES = ["reward 0.7500", "reward/number 0.5000", "reward/brevity 0.2500", "reply_length 31", "flat_groups 0.25"]


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.getvalue()).splitlines()


@pytest.fixture
def terminal(monkeypatch):
    """Call it within the test, after pytest has put its own streams in place."""
    monkeypatch.setenv("COLUMNS", str(WIDTH))
    monkeypatch.setenv("TERM", "xterm")

    def attach():
        monkeypatch.setattr(sys, "stdout", screen := Terminal())
        monkeypatch.setattr(sys, "stderr", screen)
        return screen

    return attach


@given(st.text("ab-/語   \n", max_size=200), st.integers(5, 60))
def test_wrapping_keeps_every_word_whole_and_only_a_longer_word_overhangs(text, width):
    result = wrapped(text, width)
    assert result.split() == text.split()
    assert all(cell_len(line) <= width or " " not in line for line in result.split("\n"))


def test_a_row_goes_on_under_its_value_and_a_figure_stays_with_its_name():
    assert wrapped("data    one two three four", 22) == "data    one two three\n        four"
    assert wrapped("step 1  loss 0.25  kl 0.5", 22) == "step 1  loss 0.25\n        kl 0.5"


def test_streamed_text_is_wrapped_however_it_is_cut_into_pieces(terminal):
    text = "Some rather long words that arrive in pieces of three letters, and go on for a while.\n  Then more.\n"
    output = StreamedText(screen := terminal())
    for start in range(0, len(text), 3):
        output.write(text[start : start + 3])
    assert screen.getvalue() == wrapped(text, WIDTH) != text


def test_progress_shows_the_rewards_terms_reply_length_and_flat_groups_in_whole_words(terminal):
    screen, summary = terminal(), "a summary that is a good deal longer than the width of this terminal"
    with showing_progress() as display:
        display.started({"data": summary}, 0, 2)
        display.stepped(STEP | {f"eval_{name}": STEP[name] for name in list(STEP)[4:]})
    lines = screen.lines()
    assert all(any(figure in line for line in lines) for figure in [*FIGURES, "300 tokens/s"])
    assert max(map(cell_len, lines)) <= WIDTH and summary in " ".join(" ".join(lines).split())


def test_a_log_gets_whole_lines_and_a_single_term_once(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(WIDTH))
    with showing_progress() as display:
        display.started({}, 0, 2)
        display.stepped(STEP)
        display.stepped({name: value for name, value in STEP.items() if "/" not in name} | {"reward/number": 0.75})
    say("word " * 40)
    out, err = capsys.readouterr()
    several, single = out.splitlines()
    assert all(figure in several for figure in FIGURES) and "words" not in several and "reward/" not in single
    assert err.count("\n") == 1


def test_messages_and_help_fit_and_break_no_flag_at_a_hyphen(terminal):
    screen = terminal()
    say("note: Raise " + "--max-new-tokens or " * 9)
    run(["--help"])
    assert max(map(cell_len, screen.lines())) <= WIDTH
    with pytest.raises(SystemExit):
        run(["grpo", "--help"])
    assert not [line for line in screen.lines() if re.search(r"[a-z-]-$", line)]
    assert not [line for line in screen.lines() if cell_len(line) > WIDTH]
