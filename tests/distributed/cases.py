"""A collective's case, performed on real ranks and worked out with numpy."""

from dataclasses import dataclass

import numpy as np
import torch

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
COMPLEX = (torch.complex64, torch.complex128)
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
MOVING = ("broadcast", "all_gather", "all_gather_uneven", "gather", "scatter", "all_to_all", "ring")
FOLDS = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def reductions_of(dtype):
    if dtype in INTEGERS:
        return [name for name in FOLDS if name != "avg"]
    return ["sum", "avg", "product"] + (["min", "max"] if dtype in FLOATS else [])


@dataclass(frozen=True)
class Case:
    operation: str
    dtype: torch.dtype = torch.float32
    shape: tuple = (3,)
    op: str = "sum"
    root: int = 0
    strided: bool = False
    async_op: bool = False
    seed: int = 0

    def values(self, rank, part=0):
        """Small integers, whose sums and products are exact in every dtype. Some int64 need all their bits."""
        shape = self.shape
        if self.operation in ("all_gather_uneven", "all_to_all"):
            shape = ((self.seed + rank + 2 * part) % 3, *shape)
        random = np.random.default_rng([self.seed, rank, part])
        values = random.integers(0 if self.dtype == torch.uint8 else -3, 4, shape)
        if self.dtype == torch.int64 and self.op != "product":
            values = values * (2**57 + 1)
        if self.dtype in COMPLEX:
            values = values + 1j * random.integers(-3, 4, shape)
        return np.asarray(values > 0 if self.dtype == torch.bool else values)

    def tensor(self, world, rank, part=0):
        tensor = torch.from_numpy(self.values(rank, part)).to(self.dtype)
        if not self.strided:
            return tensor.to(world.device)
        if self.dtype in COMPLEX and world.device.type == "cpu":
            return tensor.conj().resolve_conj().conj()
        return torch.stack([torch.zeros_like(tensor), tensor], dim=-1).to(world.device)[..., 1]


def perform(world, case):
    rank, size, options = world.rank, world.size, {"async_op": case.async_op}
    own, parts = case.tensor(world, rank), [case.tensor(world, rank, part) for part in range(size)]
    match case.operation:
        case "all_reduce":
            result = world.all_reduce(own, case.op, **options)
        case "reduce":
            result = world.reduce(own, case.root, case.op, **options)
        case "reduce_scatter":
            result = world.reduce_scatter(parts, case.op, out=own if case.strided else None, **options)
        case "broadcast" | "gather":
            result = getattr(world, case.operation)(own, case.root, **options)
        case "scatter":
            result = world.scatter(own, parts if rank == case.root else None, case.root, **options)
        case "all_gather" | "all_gather_uneven":
            result = getattr(world, case.operation)(own, **options)
        case "all_to_all":
            result = world.all_to_all(parts, **options)
        case "ring" if size > 1:
            sent = world.send(parts[0], (rank + 1) % size, async_op=True)
            result = world.recv(own, (rank - 1) % size, **options)
            sent.wait()
        case "ring":
            return own.cpu()
    result = result.wait() if case.async_op else result
    if case.operation in ("all_reduce", "broadcast", "scatter", "ring"):
        assert result is own
    if case.operation == "reduce" and rank != case.root:
        assert result is None
        result = own
    tensors = [] if result is None else result if isinstance(result, list) else [result]
    assert all(each.device == world.device for each in tensors)
    copies = [each.cpu().resolve_conj().clone() for each in tensors]
    return copies if isinstance(result, list) else copies[0] if copies else None


def reference(case, rank, size):
    def folded(part):
        stack = np.stack([case.values(each, part) for each in range(size)])
        total = FOLDS[case.op].reduce(stack, dtype=stack.dtype)
        return total / size if case.op == "avg" else total

    match case.operation:
        case "all_reduce":
            return folded(0)
        case "reduce":
            return folded(0) if rank == case.root else case.values(rank)
        case "reduce_scatter":
            return folded(rank)
        case "broadcast":
            return case.values(case.root)
        case "gather" if rank != case.root:
            return None
        case "gather" | "all_gather":
            return np.stack([case.values(each) for each in range(size)])
        case "all_gather_uneven":
            return [case.values(each) for each in range(size)]
        case "scatter":
            return case.values(case.root, rank)
        case "all_to_all":
            return [case.values(each, rank) for each in range(size)]
        case "ring":
            return case.values((rank - 1) % size)


def check(pool, cases):
    assert_as_reference(pool.run(lambda world: [perform(world, case) for case in cases]), cases)


def assert_as_reference(outcomes, cases):
    for rank, results in enumerate(outcomes):
        for case, result in zip(cases, results, strict=True):
            expected = reference(case, rank, len(outcomes))
            if expected is not None:
                convert = lambda array, case=case: torch.from_numpy(np.asarray(array)).to(case.dtype)  # noqa: E731
                expected = list(map(convert, expected)) if isinstance(expected, list) else convert(expected)
            exact = {} if case.op == "avg" else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(result, expected, **exact, msg=lambda text, case=case: f"{case}: {text}")
