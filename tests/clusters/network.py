"""Hosts on this machine: network namespaces with names of their own, joined by a cable and by nothing else."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.commands import Command

ADDRESSES = {"host-a": "10.77.0.1", "host-b": "10.77.0.2"}


def require(*programs, packages):
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        sys.exit(f"This test needs root, for network namespaces, and Debian's {packages}.")


def ip(*words):
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass(frozen=True)
class Host:
    name: str
    folder: Path

    @property
    def namespace(self):
        return f"instep-{os.getpid()}-{self.name}"

    def shell(self, mounts=None):
        """What runs the words after it on this host. `mounts` says what this host sees in place of a path."""
        mounts = {f"/etc/{name}": self.folder / name for name in ("hosts", "nsswitch.conf")} | (mounts or {})
        lines = [shlex.join(["mount", "--bind", str(source), str(path)]) for path, source in mounts.items()]
        script = "; ".join([f"hostname {self.name}", *lines, 'exec "$@"'])
        return ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount", "sh", "-ec", script, "sh"]

    def start(self, *words, env=(), mounts=None):
        return Command(*words, launcher=self.shell(mounts), env=env)

    def kill(self):
        """As a power cut would, except that the kernel still closes its connections."""
        while processes := ip("netns", "pids", self.namespace).split():
            for process in processes:
                with suppress(ProcessLookupError):
                    os.kill(int(process), signal.SIGKILL)
            time.sleep(0.1)

    def unplug(self):
        # Its kernel would otherwise keep a dead connection, and torchrun with it, for a quarter of an hour.
        ip("netns", "exec", self.namespace, "sh", "-c", "echo 7 > /proc/sys/net/ipv4/tcp_retries2")
        ip("-n", self.namespace, "link", "set", "cable", "down")


@contextmanager
def hosts(folder, count):
    """One host has loopback alone, and two have a cable too. Nothing of them is left afterwards."""
    names = list(ADDRESSES)[:count]
    made = [Host(name, folder / f"etc-{name}") for name in names]
    with ExitStack() as cleanup:
        for host in made:
            host.folder.mkdir(exist_ok=True)
            # As on Debian and Ubuntu, a host's own name is a loopback address.
            lines = [f"{'127.0.1.1' if name == host.name else ADDRESSES[name]} {name}\n" for name in names]
            (host.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
            (host.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
            ip("netns", "add", host.namespace)
            cleanup.callback(ip, "netns", "delete", host.namespace)
            cleanup.callback(host.kill)
            ip("-n", host.namespace, "link", "set", "lo", "up")
        if count == 2:
            first, second = (host.namespace for host in made)
            ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second)
            for host in made:
                ip("-n", host.namespace, "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "cable")
                ip("-n", host.namespace, "link", "set", "cable", "up")
        yield made
