"""Adoption of a torch process group, whoever made it: checked collectives over the same ranks."""

from datetime import timedelta

import torch.distributed as dist

from instep.devices.contract import Limits
from instep.distributed.collectives import BACKEND
from instep.distributed.collectives.group import Group
from instep.distributed.collectives.process_group import ProcessGroup
from instep.distributed.transport.device import DeviceTransport
from instep.distributed.transport.members import Members

_ON_HOST = ("gloo", BACKEND)


def adopt(process_group: dist.ProcessGroup | None, device_type: str, limits: Limits, timeout: float) -> Group:
    """A group of the same ranks. All of them call this at the same point."""
    if process_group is None:
        return Group(Members(0, (0,), timeout), None)
    if isinstance(process_group, ProcessGroup):
        return process_group.group  # The same one, so that a failure marked on the world reaches torch's callers.
    members = Members(process_group.rank(), tuple(dist.get_process_group_ranks(process_group)), timeout)
    group = Group(members, process_group.get_group_store())
    native = device_type != "cpu" and backend_of(process_group, device_type) not in _ON_HOST
    if native and not limits.host_staged_collectives and group.size > 1:
        group.device_transports[device_type] = DeviceTransport(group.host, process_group, limits)
    return group


def backend_timeout(backend: str, seconds: float) -> timedelta:
    """The time-out for a new process group. A device's backend names no rank, so the watchdog's must come first."""
    return timedelta(seconds=seconds if backend in _ON_HOST else seconds + 60)


def backend_of(process_group: dist.ProcessGroup | None, device_type: str) -> str:
    """The backend that serves a type of device. Where the group has none for it, tensors travel on the host."""
    if process_group is None:
        return "none"
    if isinstance(process_group, ProcessGroup):
        return BACKEND  # Even in a composite: torch drops the other backends for a group that is written in Python.
    backends = dict(pair.split(":") for pair in dist.get_backend_config(process_group).split(","))
    return backends.get(device_type) or backends.get("cpu", BACKEND)
