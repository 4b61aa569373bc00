"""FSDP (ZeRO-3): weights of which each rank holds only a shard, on torch's FSDP2."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from instep.distributed.collectives import BACKEND
from instep.distributed.errors import WorkFailedError
from instep.distributed.registration import register_backend
from instep.distributed.world import World
from instep.engine.parallel.fsdp import internals
from instep.engine.parallel.fsdp.collectives import AllGather, BlockingReduceScatter, LateSum, ReduceScatter
from instep.engine.parallel.fsdp.offload import HostShards
from instep.engine.parallel.fsdp.schedule import BlockSchedule, FsdpUnit
from instep.engine.parallel.grad_buffer import GradBuffer, scale, sums_of_squares
from instep.engine.parallel.mesh import Mesh
from instep.engine.parallel.placement import (
    MEMORY_FRACTION_FOR_HOLDING,
    SHARDS_QUANTIZED,
    Holders,
    compute_dtype,
    is_quantized,
    master_dtype,
    move_buffers,
)
from instep.engine.parallel.shards import Shard, unshard

# Whole weights may take this much of the free memory. The rest is for activations, and for a sampler's KV cache.
_MEMORY_FRACTION_FOR_GATHERING = 0.75


class FsdpWeights:
    """A model's sharded weights, trained or frozen, with the shards of their gradients.

    FSDP2 all-gathers a block's weights while it runs, and reduce-scatters its gradients in backward. The shards of the
    trained weights are the fp32 master weights themselves. `schedule` keeps the ranks' collectives in step.

    FSDP2 knows only of this rank's sharding group, since its own hybrid mode would all-reduce past the checked
    collectives. The groups add up their gradient shards once a step, in `reduce_gradients`.
    """

    sharded = True

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        world: World,
        mesh: Mesh,
        used: set[str],
        *,
        trains: bool,
        working_dtype: torch.dtype | None,
        offload: bool,
    ) -> None:
        """Takes the model from the host a block at a time. What FSDP2 can't shard is only moved to the device."""
        self._world, self._used, self._trains, self._working_dtype = world, used, trains, working_dtype
        self._group = group = mesh.shard_group(world)
        self._replicas = mesh.replica_group(world)
        # Offloaded gradients travel on from FSDP2's side stream, which is how their copies stay behind the computation.
        self._reduction = ReduceScatter(group) if group.size > 1 and not offload else None
        self._passes_to_hold = 0
        self._holding = False
        """Whether the current micro-batch leaves its gradients whole, for a later one to reduce."""
        self._holders = holders = Holders(model)
        self.parameters: dict[str, nn.Parameter] = {}
        """The sharded parameters, trained or not."""
        self._emptied: dict[str, nn.Parameter] = {}
        """The parameters that the model came with, which `release` fills again."""
        self._whole_bytes = 0
        inner, outer = holders.by_block(list(blocks))
        move_buffers(model, world)
        with _mesh_of(group) as ranks:
            units = [self._shard(block, names, ranks, offload) for block, names in zip(blocks, inner, strict=True)]
            self._root = self._shard(model, outer, ranks, offload, units)
        self._units: list[Any] = [self._root, *units]
        self.schedule = BlockSchedule(group, self._root, units)

        self._on_host: HostShards | None = None
        with self.micro_batch():
            self.schedule.warm_up()
        if offload:
            self._on_host = HostShards(self._units, self.parameters, self.schedule.following, working_dtype, world)
        self.casts = self._on_host.casts if self._on_host else {}
        self.copy_dtypes = {name: cast.dtype for name, cast in self.casts.items()}

        trained = {name: p for name, p in self.parameters.items() if trains and p.requires_grad}
        self.masters = {name: nn.Parameter(internals.local_shard(p)) for name, p in trained.items()}
        self._grads = GradBuffer({} if offload else self.masters, world.device)
        for name, total in self._grads.views.items():
            internals.add_gradients_to(trained[name], LateSum(total, self._reduction) if self._reduction else total)
        self._whole_gradient_bytes = sum(parameter.numel() * parameter.itemsize for parameter in trained.values())
        self._gradients = self._on_host.gradients if self._on_host else self._grads.views
        self._gradient_memory = list(self._gradients.values()) if offload else self._grads.flats

    def _shard(
        self, module: nn.Module, names: list[str], mesh: DeviceMesh, offload: bool, inner: Sequence[FsdpUnit] = ()
    ) -> FsdpUnit:
        holders, group = self._holders, self._group
        taken = [name for name in names if self._prepare(name)]
        trained = [name for name in taken if holders.get(name).requires_grad]
        unit: Any = FsdpUnit(module, trained, holders, self._used)
        unit.inner = nn.ModuleList(inner)
        param_dtype = None if self._working_dtype == torch.float32 else self._working_dtype
        reduce_dtype = torch.float32 if param_dtype else None
        fully_shard(
            unit,
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False),
            # `HostShards` pins them later, without rounding each up to a power of two.
            offload_policy=CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy(),
            ignored_params=set(module.parameters()) - {holders.get(name) for name in taken},
        )
        if group.size > 1:  # alone, FSDP2 would copy the gradients once more to divide them by one
            unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_custom_all_gather(AllGather(group))
        unit.set_custom_reduce_scatter(self._reduction or BlockingReduceScatter(group))
        self.parameters |= {name: holders.get(name) for name in taken}
        return unit

    def _prepare(self, name: str) -> bool:
        """Put a parameter on the device, and tell whether FSDP2 is to have it. It then has rank 0's values."""
        own = self._holders.get(name)
        trained = self._trains and own.requires_grad
        dtype = master_dtype(own) if trained else compute_dtype(own, self._working_dtype)
        # Packed bytes are sharded too, but not another library's class of them, which carries state of its own.
        is_plain = (
            SHARDS_QUANTIZED and type(own) is nn.Parameter
            if is_quantized(own)
            else dtype != torch.float64 and not own.is_complex()
        )
        if not (is_plain and own.dim() and own.numel()):
            self._holders.move(name, self._world)
            return False
        # A copy, because receiving into a mapped file's pages would give each rank its own copy of the whole file.
        whole = own.detach().to(self._world.device, copy=True).contiguous()
        if self._world.size > 1:
            self._world.broadcast(whole)
        self._holders.set(name, nn.Parameter(whole.to(dtype), trained))
        self._emptied[name] = own
        own.data, own.grad = own.new_empty(0), None
        self._whole_bytes += whole.numel() * compute_dtype(whole, self._working_dtype).itemsize
        return True

    def local_shards(self) -> dict[str, Tensor]:
        return {name: internals.local_shard(parameter) for name, parameter in self.parameters.items()}

    def release(self) -> None:
        """Make the model a plain one again, with whole weights on the host."""
        for name, shard in self.local_shards().items():
            own = self._emptied[name]
            whole = unshard(Shard(shard, tuple(self.parameters[name].shape)), self._group)
            values = whole.to(compute_dtype(whole, self._working_dtype))
            if own.is_cpu:  # the caller may still refer to it, as an optimizer does
                own.data = values
            self._holders.set(name, own if own.is_cpu else nn.Parameter(values, own.requires_grad))
        self.schedule.release()
        internals.remove_hooks(self._root)

    def zero_gradients(self) -> None:
        internals.drop_whole_gradients(self._root)
        self._passes_to_hold = 0
        self._grads.zero()
        if self._on_host:
            self._on_host.zero_gradients()
        for name, master in self.masters.items():
            master.grad = self._gradients[name]

    def bytes_to_hold(self) -> int:
        """The size of the whole gradients, if this rank has room to keep them between micro-batches, and else 0."""
        room = MEMORY_FRACTION_FOR_HOLDING * self._world.accelerator.memory().available
        return self._whole_gradient_bytes if self._group.size > 1 and self._whole_gradient_bytes <= room else 0

    def expect(self, micro_batches: int, *, short_of_memory: bool) -> None:
        """Of so many micro-batches only the last will reduce its gradients, if the whole group has room for that."""
        if micro_batches > 1 and all(self._group.all_gather_object(not short_of_memory and self.bytes_to_hold())):
            self._passes_to_hold = micro_batches - 1

    def backward(self, objective: Tensor | float) -> None:
        self._holding = self._passes_to_hold > 0
        self._passes_to_hold -= self._holding
        for unit in self._units:
            unit.set_requires_gradient_sync(not self._holding, recurse=False)
        self.schedule.backward(objective)
        if self._reduction:
            self._reduction.finish()

    def reduce_gradients(self) -> None:
        """Add up the sharding groups' gradients. If they are offloaded, the device must be idle."""
        if self._on_host:
            self._on_host.settle_gradients()
        for total in self._gradient_memory if self._replicas.size > 1 else ():
            total.copy_(self._replicas.all_reduce(total.to(self._world.device)))

    def sums_of_squares(self) -> list[Tensor]:
        return sums_of_squares(self._gradient_memory)

    def unscale_and_clip(self, factor: float) -> None:
        scale(self._gradient_memory, factor)

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """The context of one micro-batch. However it ends, nothing stays gathered and no gradient is counted twice."""
        try:
            yield
        except BaseException:
            self._holding = False
            self._world.accelerator.synchronize()
            raise
        finally:
            if not self.schedule.gathered:
                self._reset()

    @contextmanager
    def gathered(self) -> Iterator[bool]:
        """Keep all weights whole inside, if every rank has room for them. Gives whether they are."""
        if self.schedule.gathered:
            yield True
            return
        room = _MEMORY_FRACTION_FOR_GATHERING * self._world.accelerator.memory().available
        try:
            fits = all(self._world.all_gather_object(self._whole_bytes <= room))
            self.schedule.gathered = fits and self._try_to_gather()
            yield self.schedule.gathered
        finally:
            self.schedule.gathered = False
            self._reset()

    def _try_to_gather(self) -> bool:
        accelerator = self._world.accelerator
        try:
            with accelerator.guard_memory():
                for unit in self._units:
                    unit.unshard()
            self._world.barrier()
            return True
        except WorkFailedError:
            pass
        except Exception as error:
            if not accelerator.is_out_of_memory(error):
                raise
            if self._world.size > 1:
                self._world.mark_failed("the whole weights did not fit")
        accelerator.synchronize()
        self._reset()
        return False

    def _reset(self) -> None:
        self.schedule.end_micro_batch()
        if self._on_host:
            self._on_host.prefetcher.drop()
        if self._reduction:
            self._reduction.drop()
        if not self._holding:
            internals.drop_whole_gradients(self._root)
        self._holding = False
        internals.reset(self._root)


@contextmanager
def _mesh_of(world: World) -> Iterator[DeviceMesh]:
    """The world as a mesh. FSDP2 asks a process group for its size and rank, so a lone process briefly makes one."""
    if world.process_group is not None:
        yield DeviceMesh.from_group(world.process_group, world.device.type)
        return
    if dist.is_initialized():
        group = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    else:
        register_backend()
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD
    try:
        yield DeviceMesh.from_group(group, world.device.type)
    finally:
        dist.destroy_process_group(group)
