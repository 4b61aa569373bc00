"""The simulated device runs Triton's kernels, counts them, and refuses the host's tensors as a GPU would."""

import pytest
import torch
import torch.nn.functional as F

from instep.devices.triton.gated_activation import gate
from instep.testing.sim import simulate
from tests.ranks import Pool


def test_a_launch_gives_the_right_values_and_is_counted(device):
    if device.type != "cpu":
        pytest.skip("the simulated device needs the interpreter")

    def body(world):
        gates, up = torch.randn(2, 3, 40)
        on_device = gates.to(world.device), up.to(world.device)
        with simulate(triton=True) as counted:
            assert type(world.accelerator.decoding()).__name__ == "TritonDecoding"
            found = gate(*on_device, "silu")
            assert counted.bytes_moved == {"triton:gated_activation._gate": 3 * gates.nbytes}
            with pytest.raises(RuntimeError, match="was given tensors on cpu and sim"):
                gate(on_device[0], up, "silu")
        torch.testing.assert_close(found.cpu(), F.silu(gates) * up)

    with Pool(1, "sim") as pool:
        pool.run(body)
