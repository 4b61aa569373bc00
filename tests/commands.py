"""The `instep` command in real processes."""

import io
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress

import psutil

INSTEP = [sys.executable, "-m", "instep"]
PATIENCE = 200


class Command:
    """A command in a process group of its own, as a shell would start it. Leaving `with` ends all that is left."""

    def __init__(self, *arguments, launcher=INSTEP, stdin="", env=()):
        self._output = [tempfile.NamedTemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            [*launcher, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=self._output[0],
            stderr=self._output[1],
            env={**os.environ, **dict(env)},
            start_new_session=True,
        )
        self.process.stdin.write(stdin.encode())
        self.process.stdin.close()

    @property
    def stdout(self):
        with open(self._output[0].name) as file:
            return file.read()

    @property
    def stderr(self):
        with open(self._output[1].name) as file:
            return file.read()

    def wait(self):
        return self.process.wait(PATIENCE)

    def wait_until(self, condition, pause=0.02):
        """Wait for `condition()`. False if the command ended first."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.process.poll() is not None:
                return False
            assert time.monotonic() < deadline, self.stderr
            time.sleep(pause)
        return True

    def members(self):
        """The living processes of its group."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def rank(self, number):
        return next(member for member in self.members() if member.environ().get("RANK") == str(number))

    def signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def is_gone(self, seconds=10):
        deadline = time.monotonic() + seconds
        while self.members() and time.monotonic() < deadline:
            time.sleep(0.05)
        return not self.members()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            with suppress(psutil.Error):  # torchrun's ranks have groups of their own
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
        self.signal_group(signal.SIGKILL)
        self.process.wait()
        for file in self._output:
            file.close()


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def in_process(world, argv, typed=""):
    """What the command prints, run inside a kept rank."""
    from instep.cli.main import run

    sys.stdin = io.StringIO(typed)
    with redirect_stdout(io.StringIO()) as output:
        assert run(list(map(str, argv))) == 0
    return output.getvalue()
