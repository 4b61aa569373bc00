"""Every private name of FSDP2 and DTensor that the engine needs. They are those of torch 2.11 to 2.13."""

from typing import Any

from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.tensor import DTensor


def local_shard(parameter: Any) -> Tensor:
    return parameter._local_tensor.detach()


def sharded_like(parameter: Any, shard: Tensor) -> Tensor:
    """A DTensor over this rank's shard. `DTensor.from_local` would move an offloaded one to the device."""
    return DTensor(shard, parameter._spec, requires_grad=False)


def remove_hooks(root: Any) -> None:
    """Remove the state dict hooks that FSDP2 puts on the modules that hold its parameters."""
    for unit in root._get_fsdp_state()._state_ctx.all_states:
        if (group := unit._fsdp_param_group) is not None:
            handles = [parameter._post_load_hook_handle for parameter in group.fsdp_params]
            handles += group._module_to_pre_save_state_dict_hook_handle.values()
            handles += group._module_to_pre_load_state_dict_hook_handle.values()
            for handle in handles:
                handle.remove()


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
