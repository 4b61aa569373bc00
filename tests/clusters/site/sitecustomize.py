"""On the cluster tests' PYTHONPATH, so that it acts inside the unmodified command, whoever starts that."""

import os
import time

if brake := os.environ.get("CLUSTER_TEST_BRAKE"):
    from instep.engine import phases

    def _dawdle(phase, step, subject):
        """A tiny model would finish before a host has had time to leave and come back."""
        if phase == "update" and os.path.exists(brake):
            time.sleep(0.5)

    _listening = phases.listening(_dawdle)
    _listening.__enter__()

if os.environ.get("CLUSTER_TEST_CARDS"):
    from instep.testing.sim import Simulated

    Simulated.visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    Simulated.count = lambda self: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
