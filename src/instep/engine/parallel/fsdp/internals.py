"""Every private name of FSDP2 and DTensor that the engine needs. They are those of torch 2.11 to 2.13."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ShardedState
from torch.distributed.tensor import DTensor


def local_shard(parameter: Any) -> Tensor:
    return parameter._local_tensor.detach()


def add_gradients_to(parameter: Any, total: Any) -> None:
    """FSDP2 will hand over each reduced gradient of a sharded parameter, on the device, by `total += gradient`."""
    # `DTensor.from_local` would move an offloaded shard to the device.
    parameter.grad = DTensor(local_shard(parameter), parameter._spec, requires_grad=False)
    parameter.grad._local_tensor = total


class OffloadedParameter:
    """FSDP2's record of a parameter that it has offloaded. Use it only after the first forward has set FSDP2 up."""

    def __init__(self, record: Any) -> None:
        self._record = record
        self.parameter = record.sharded_param

    @classmethod
    def of_unit(cls, unit: Any) -> list["OffloadedParameter"]:
        group = unit._get_fsdp_state()._fsdp_param_group
        return [cls(record) for record in group.fsdp_params] if group else []

    @property
    def padded_shard(self) -> Tensor:
        """The flat shard, as long as rank 0's. It is what FSDP2 sends to the device, until `fetch_by`."""
        return self._record._sharded_param_data

    def keep_shard_in(self, shard: Tensor) -> None:
        self.parameter._local_tensor = shard

    def fetch_by(self, fetch: Callable[[], Tensor]) -> None:
        """From now on FSDP2 moves nothing itself: `fetch` gives it the padded shard on the device."""
        record = self._record
        del record._sharded_param_data
        record.__class__, record.fetch, record.offload_to_cpu = _Fetching, fetch, False


class _Fetching(FSDPParam):
    fetch: Callable[[], Tensor]

    @property
    def _sharded_param_data(self) -> Tensor:  # type: ignore[override]
        return self.fetch()


def remove_hooks(root: Any) -> None:
    """Remove the state dict hooks that FSDP2 puts on the modules that hold its parameters."""
    for unit in root._get_fsdp_state()._state_ctx.all_states:
        if (group := unit._fsdp_param_group) is not None:
            handles = [parameter._post_load_hook_handle for parameter in group.fsdp_params]
            handles += group._module_to_pre_save_state_dict_hook_handle.values()
            handles += group._module_to_pre_load_state_dict_hook_handle.values()
            for handle in handles:
                handle.remove()


def drop_whole_gradients(root: Any) -> None:
    """Free the gradients that have not been reduced."""
    for unit in root._get_fsdp_state()._state_ctx.all_states:
        for parameter in unit._fsdp_param_group.fsdp_params if unit._fsdp_param_group else ():
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def reset(root: Any) -> None:
    """Return to the state between micro-batches, from anywhere in one. The device must be idle after a failure.

    torch's own `reset_iter_state` is new in 2.13, and leaves weights behind that were gathered only in part.
    """
    state = root._get_fsdp_state()
    context, comms = state._state_ctx, state._comm_ctx
    context.iter_forward_root = None
    context.post_backward_final_callback_queued = False
    comms.all_gather_state = comms.reduce_scatter_state = None
    comms.reduce_scatter_states, comms.post_forward_order = [], []
    for unit in context.all_states:
        unit._training_state = TrainingState.IDLE
        if (group := unit._fsdp_param_group) is None:
            continue
        group._training_state, group._sharded_state = TrainingState.IDLE, ShardedState.SHARDED
        group._all_gather_result = group._post_reduce_event = None
        group._post_forward_indices.clear()
        for parameter in group.fsdp_params:
            parameter.to_sharded()
