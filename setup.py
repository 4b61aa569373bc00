"""The one compiled part. Where it can't be built the install goes on, and gloo carries what it would have."""

import sys

from setuptools import Extension, setup

shared_memory = Extension(
    "instep.distributed._channel",
    ["src/instep/distributed/_channel.c"],
    depends=["src/instep/distributed/_reducers.h"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=gnu11", "-O3", "-fwrapv"],
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[shared_memory] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
