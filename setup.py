"""The compiled parts. Where one can't be built the install goes on, and gloo or torch does its work."""

import platform
import sys

from setuptools import Extension, setup

OPTIONAL = {"define_macros": [("Py_LIMITED_API", "0x030B0000")], "py_limited_api": True, "optional": True}

shared_memory = Extension(
    "instep.distributed._channel",
    ["src/instep/distributed/_channel.c"],
    depends=["src/instep/distributed/_reducers.h"],
    extra_compile_args=["-std=gnu11", "-O3", "-fwrapv"],
    **OPTIONAL,
)
few_rows = Extension(
    "instep.devices._few_rows",
    ["src/instep/devices/_few_rows.c"],
    depends=["src/instep/devices/_few_rows.h"],
    extra_compile_args=["-std=gnu11", "-O3"],
    libraries=["m"],
    **OPTIONAL,
)

extensions = [shared_memory, few_rows] if platform.machine() == "x86_64" else [shared_memory]
setup(
    ext_modules=extensions if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
