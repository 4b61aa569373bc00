from tests.gpu.runs import on_cpu, settings

__all__ = ["on_cpu", "settings"]
