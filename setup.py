"""Builds the C kernels. They are optional: without a compiler the package still installs."""

import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError


class BuildWithOpenMPIfPresent(build_ext):
    def build_extension(self, ext: Extension) -> None:
        flags = ext.extra_compile_args
        # On macOS a second OpenMP runtime beside PyTorch's aborts the process.
        if sys.platform == "linux":
            ext.extra_compile_args, ext.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
            try:
                return super().build_extension(ext)
            except CCompilerError:
                ext.extra_compile_args, ext.extra_link_args = flags, []
        super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "float8comm.codec._native",
            sources=sorted(glob("float8comm/codec/csrc/*.c")),
            depends=sorted(glob("float8comm/codec/csrc/*.h")),
            # A fused multiply-add would round sums differently from the reference.
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildWithOpenMPIfPresent},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
