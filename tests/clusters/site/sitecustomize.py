"""On the cluster tests' PYTHONPATH, so that it acts inside the unmodified command, whoever starts that."""

import os
import time

if brake := os.environ.get("CLUSTER_TEST_BRAKE"):
    from instep.distributed.hooks import Hooks

    _emit = Hooks.emit

    def _slow_emit(hooks, event):
        """Slow each step. A tiny model would finish before a host has had time to leave and come back."""
        if event.phase == "update" and os.path.exists(brake):
            time.sleep(0.5)
        _emit(hooks, event)

    Hooks.emit = _slow_emit

if os.environ.get("CLUSTER_TEST_CARDS"):
    from instep.testing.sim import Simulated

    Simulated.visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    Simulated.count = lambda self: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
