"""The build's two generating steps: Python from the protobuf files, and the Cython modules."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from Cython.Build import cythonize
from grpc_tools import protoc
from setuptools import Extension, setup

# Modules that need a system library, with its pkg-config name. Without it they are left out.
OPTIONAL = {"emberfs.fuse._libfuse": "fuse3", "emberfs.storage._uring": "liburing"}


def generate_protobuf() -> None:
    sources = sorted(str(path) for path in Path("proto").rglob("*.proto"))
    if protoc.main(["protoc", "-Iproto", "--python_out=src", "--pyi_out=src", *sources]):
        sys.exit("error: protoc could not compile proto/")


def library_flags(library: str, kind: str) -> list[str] | None:
    if not shutil.which("pkg-config"):
        return None
    found = subprocess.run(["pkg-config", kind, library], capture_output=True, text=True)
    return None if found.returncode else found.stdout.split()


def extensions() -> list[Extension]:
    modules = []
    for source in sorted(Path("src").rglob("*.pyx")):
        name = ".".join(source.relative_to("src").with_suffix("").parts)
        compile_flags, link_flags = [], []
        if library := OPTIONAL.get(name):
            compile_flags = library_flags(library, "--cflags")
            link_flags = library_flags(library, "--libs")
            if compile_flags is None or link_flags is None:
                print(f"warning: no {library} headers; leaving out {name}", file=sys.stderr)
                continue
        modules.append(
            Extension(
                name,
                [str(source)],
                include_dirs=[str(source.parent), "src/emberfs"],
                depends=["src/emberfs/crc32c.h"],
                define_macros=[("_GNU_SOURCE", "1"), ("_FILE_OFFSET_BITS", "64")],
                extra_compile_args=["-O2", "-g0", *compile_flags],
                extra_link_args=link_flags,
            )
        )
    return modules


generate_protobuf()
setup(
    ext_modules=cythonize(
        extensions(),
        build_dir="build/cython",
        include_path=["src"],
        compiler_directives={"language_level": 3},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
