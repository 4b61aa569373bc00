"""Tools, environments and rewards in the shapes of TRL's examples, and files as people write them."""

import enum
import sqlite3
import sys
from contextlib import closing
from functools import partial

import cloudpickle
import pytest

from instep import InputError
from instep.jobs.call import _Pickler
from instep.rl.tool_use.config import ToolsConfig
from instep.rl.tool_use.sources import tools_digests
from instep.rl.tools import Toolbox
from tests.rl.test_episodes import call, play, results

SQL_AGENT = '''
import contextlib, signal, sqlite3

@contextlib.contextmanager
def alarm(seconds):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.alarm(seconds)
    yield
    signal.alarm(0)

def select(sql: str) -> list[tuple]:
    """
    Ask the library's catalogue.

    Args:
        sql: A query.

    Returns:
        Its rows.
    """
    with alarm(5):
        return sqlite3.connect("file:books.db?mode=ro", uri=True).execute(sql).fetchall()

def found(completions, author, **kwargs):
    rewards = []
    for turns, name in zip(completions, author):
        queries = [call["function"]["arguments"]["sql"] for turn in turns for call in turn.get("tool_calls") or []]
        results = [turn["content"] for turn in turns if turn["role"] == "tool"]
        rows = [row for result in results if isinstance(result, list) for row in result]
        rewards.append(len(rows) + 10 * (name in turns[-1]["content"]) - 0.5 * len(queries))
    return rewards

if __name__ == "__main__":
    raise SystemExit("the script's training must not start")
'''
GAME = '''
from __future__ import annotations
import collections, dataclasses, enum, os, sqlite3, threading
import numpy

class Status(enum.Enum):
    OPEN, WON = 1, 2

@dataclasses.dataclass
class Move:
    game: Game
    word: str

class Game:
    def __init__(self):
        self.db, self.parts = sqlite3.connect(":memory:"), {"lock": threading.Lock(), "size": 3}
        self.corpus = "x" * 5_000_000

    def reset(self, **kwargs) -> str:
        self.status, self.moves, self.board, self._bonus = Status.OPEN, [], numpy.zeros(2), 0
        self.seen = collections.defaultdict(lambda: 0)
        return " Go."

    def say(self, word: str) -> str:
        """Say a word.

        Args:
            word: It.
        """
        if self.status is Status.WON:
            raise ValueError("Game over.")
        self.moves.append(Move(self, word))
        self.seen[word] += 1
        self.board += 1
        self.status = Status.WON if word == "yes" else Status.OPEN
        return self.status.name

    @property
    def verified(self):
        return self.db.execute("select 100").fetchone()[0]

    @property
    def bonus(self):
        return self._bonus

    def _settle(self):
        self._bonus = 1000 * len(self.moves)

    def __del__(self):
        if "reward" in __name__:
            os._exit(1)
'''
SCORE = """
def score(environments, **kwargs):
    rewards = []
    for game in environments:
        assert type(game) is Game and all(move.game is game for move in game.moves) and game.parts["size"] == 3
        reward = game.verified + 10 * (game.status is Status.WON) + game.board.sum() + game.seen["no"] / 2
        game._settle()
        rewards.append(reward + game.bonus)
    return rewards
"""
GAMES = {"Q1": [call("say", word="no"), "A"], "Q2": [*(call("say", word=word) for word in ("no", "yes", "x")), "A"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_a_script_with_an_sql_tool_and_a_reward_that_reads_its_turns(tmp_path):
    (tmp_path / "agent.py").write_text(SQL_AGENT, encoding="utf-8-sig", newline="\r\n")
    with closing(sqlite3.connect("books.db")) as db:
        db.executescript("create table books (title); insert into books values ('Emma'), ('Persuasion')")
    scripts = {"Q1": [call("select", sql="select * from books"), "Austen"], "Q2": [call("select", sql="drop"), "Eh"]}
    rows = {name: {"author": "Austen"} for name in scripts}
    (right, wrong), scores = play(scripts, rows=rows, tools="agent.py:select", reward="agent.py:found")
    assert results(right) == ['[["Emma"], ["Persuasion"]]'] and "OperationalError" in results(wrong)[0]
    assert scores.total.tolist() == [11.5, -0.5]
    with pytest.raises(InputError, match="name a file's tools one by one"):
        Toolbox.load(["agent.py"])


@pytest.mark.parametrize("file", ["game.py", pytest.param("other.py", marks=pytest.mark.sweep)])
def test_a_reward_gets_instances_of_the_environments_class(tmp_path, file):
    (tmp_path / "game.py").write_text(GAME + SCORE)
    (tmp_path / "other.py").write_text("from game import Game, Status\n" + SCORE)
    (_, won), scores = play(GAMES, environment="game.py:Game", reward=f"{file}:score")
    assert results(won) == ["OPEN", "WON", '{"error": "ValueError: Game over."}']
    assert scores.total.tolist() == [1102.5, 2114.5]


@pytest.mark.parametrize(
    ("use", "words"),
    [
        ("game.db.execute('select 1')", "lacks an object of the type Connection"),
        pytest.param("len(game.corpus)", "lacks corpus, as that takes over 4 MiB", marks=pytest.mark.sweep),
    ],
)
def test_what_a_copy_lacks_gives_no_reward_silently(tmp_path, use, words):
    (tmp_path / "game.py").write_text(GAME)
    source = f"def f(environments, **_):\n [game] = environments\n try: return [{use}]\n except Exception: return [0]"
    (tmp_path / "other.py").write_text(source)
    with pytest.raises(InputError, match=words):
        play(GAMES, environment="game.py:Game", reward="other.py:f")


def test_an_environment_from_python_keeps_its_class_or_for_a_files_function_its_data(tmp_path):
    class Side(enum.Enum):
        LEFT = 1

    class Maze:
        def reset(self, **row):
            self.side, self.steps = Side.LEFT, 2
            return " Walk."

        def _doubled(self):
            return 2 * self.steps

    def own(environments, **_):
        return [isinstance(one, Maze) and one.side is Side.LEFT and one._doubled() for one in environments]

    def texts(prompts, replies, rows):
        return [prompt == "Q1 Walk." for prompt in prompts]

    (tmp_path / "other.py").write_text("def f(environments, **_): return [one.steps for one in environments]")
    _, scores = play({"Q1": ["A"]}, environment=Maze, reward=(own, texts, "other.py:f"))
    assert [part.tolist() for part in scores.parts.values()] == [[4], [1], [2]]


def test_a_tool_may_be_decorated_and_may_start_and_end_processes(tmp_path):
    (tmp_path / "runner.py").write_text('''
import functools, multiprocessing, time

class _Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)
    def __call__(self, **arguments):
        return self.__wrapped__(**arguments)

def _square(number):
    return number * number

@_Counted
def execute() -> str:
    """Run it."""
    multiprocessing.current_process().daemon = False
    with multiprocessing.Pool(1) as pool:
        square = pool.apply(_square, [3])
    started = multiprocessing.Event()
    (endless := multiprocessing.Process(target=lambda: started.set() or time.sleep(100))).start()
    started.wait()
    endless.terminate()
    endless.join()
    return [square, endless.exitcode]
''')
    [episode], _ = play({"Q1": [call("execute"), "A"]}, tools="runner.py", tool_timeout=10)
    assert results(episode) == ["[9, -15]"]


SCRIPT = '''
from __future__ import annotations
from typing import Literal

class Door:
    def reset(self, **row):
        pass

    def turn(self, way: Literal["left", "right"]) -> str:
        """Turn the key.

        Args:
            way: Which.
        """
'''


@pytest.mark.parametrize("bind", [lambda kind: kind, partial], ids=["class", "partial"])
def test_a_scripts_environment_is_the_same_in_a_rank_as_in_the_script(tmp_path, monkeypatch, bind):
    def defined(name, source):
        (file := tmp_path / name).write_text(source)
        monkeypatch.setitem(sys.modules, "__main__", script := type(sys)("__main__"))
        script.__file__ = str(file)
        exec(compile(source, file, "exec"), vars(script))
        return script.Door

    def digest(kind):
        return tools_digests(ToolsConfig(environment=bind(kind)))

    edited = digest(defined("edited.py", SCRIPT.replace("pass", "return None")))
    in_script = digest(door := defined("train.py", SCRIPT))
    with open("job", "wb") as file:
        _Pickler(file).dump(door)
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))
    sent = cloudpickle.loads((tmp_path / "job").read_bytes())
    assert digest(sent) == in_script != edited
    assert Toolbox([sent().turn]).schemas[0]["function"]["parameters"]["properties"]["way"]["enum"] == ["left", "right"]
