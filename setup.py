"""Compiles lib/attach into the Python extension, which therefore needs no installed qs."""

import re
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, setup

extension = Extension(
    "qs_attach._reader",
    sources=sorted(glob("python/*.cc") + glob("lib/attach/*.cc")),
    include_dirs=[".", "include"],
    py_limited_api=True,
    extra_compile_args=[
        *("-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    ],
    extra_link_args=["-Wl,--as-needed", "-Wl,--version-script=python/exports.map"],
)

# By default setuptools would leave its files in the checkout, some of them in CMake's build/.
with TemporaryDirectory() as scratch:
    setup(
        version=re.search(r"project\(qs VERSION (\S+)", Path("CMakeLists.txt").read_text())[1],
        ext_modules=[extension],
        options={
            "build": {"build_base": scratch},
            "egg_info": {"egg_base": scratch},
            "bdist_wheel": {"py_limited_api": "cp310"},
        },
    )
