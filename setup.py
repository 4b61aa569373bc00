"""The compiled parts. Where one can't be built the install goes on, and gloo or torch does its work."""

import platform
import sys
from glob import glob

from setuptools import Extension, setup

OPTIONAL = {"define_macros": [("Py_LIMITED_API", "0x030B0000")], "py_limited_api": True, "optional": True}

shared_memory = Extension(
    "instep.distributed.transport._channel",
    ["src/instep/distributed/transport/_channel.c"],
    depends=["src/instep/distributed/transport/_reducers.h"],
    extra_compile_args=["-std=gnu11", "-O3", "-fwrapv"],
    **OPTIONAL,
)
kernels = Extension(
    "instep.devices.cpu._kernels",
    sorted(glob("src/instep/devices/cpu/csrc/*.c")),
    depends=sorted(glob("src/instep/devices/cpu/csrc/*.h")),
    extra_compile_args=["-std=gnu11", "-O3", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno"],
    libraries=["m"],
    **OPTIONAL,
)

extensions = [shared_memory, kernels] if platform.machine() == "x86_64" else [shared_memory]
setup(
    ext_modules=extensions if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
