"""A simulated accelerator, `--device sim`: a real torch device type whose kernels run on the CPU.

Code that runs on it makes no assumption that holds only on a CPU or only for one vendor.
"""

from instep.testing.sim.entry import Simulated
from instep.testing.sim.hardware import ALL_LIMITS, Hardware, SimulatedOutOfMemory, simulate
from instep.testing.sim.interconnect import simulate_interconnect

__all__ = ["ALL_LIMITS", "Hardware", "Simulated", "SimulatedOutOfMemory", "simulate", "simulate_interconnect"]
