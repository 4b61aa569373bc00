"""Registration of the "instep" backend with torch.distributed.

`import torch` calls this through an entry point, so it loads nothing until a group is made.
"""

from typing import Any

from instep.distributed.collectives import BACKEND


def register_backend() -> None:
    import torch.distributed as dist

    if dist.is_available() and BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _backend_options: Any) -> Any:
    from instep.distributed.collectives.process_group import ProcessGroup

    return ProcessGroup(options)
