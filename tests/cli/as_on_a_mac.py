"""As `sitecustomize`, this takes from a process what a Mac lacks. Only psutil, with its own ways there, is spared."""

import os
import resource
import sys
from types import ModuleType, SimpleNamespace

import psutil


def _caller(depth):
    return sys._getframe(depth + 1).f_globals.get("__name__", "")


def _hide_files(event, arguments):
    is_access = event in ("open", "os.listdir", "os.scandir")
    if is_access and str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm")) and "psutil" not in _caller(1):
        raise FileNotFoundError(arguments[0])


class _Sys(ModuleType):
    platform = property(lambda self: "darwin" if _caller(1).startswith("instep") else vars(self)["platform"])


_memory_info, _getrusage = psutil.Process.memory_info, resource.getrusage
psutil.Process.memory_info = lambda self: SimpleNamespace(rss=_memory_info(self).rss, vms=_memory_info(self).vms)
resource.getrusage = lambda who: SimpleNamespace(ru_maxrss=_getrusage(who).ru_maxrss * 1024)
sys.addaudithook(_hide_files)
sys.__class__ = _Sys
sys.modules["instep.distributed.transport._channel"] = None
for _name in ("sched_getaffinity", "sched_setaffinity", "memfd_create", "posix_fallocate", "fdatasync", "pidfd_open"):
    vars(os).pop(_name, None)
