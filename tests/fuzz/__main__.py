"""Builds the native modules with sanitizers in a scratch folder, and fuzzes those."""

import argparse
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build(scratch):
    package = scratch / "emberfs"
    shutil.copytree(ROOT / "src/emberfs", package, ignore=shutil.ignore_patterns("*.so", "fuse"))
    for source in package.rglob("*.pyx"):
        translated = source.with_suffix(".c")
        subprocess.run([sys.executable, "-m", "cython", "-3", "-I", scratch, source], check=True)
        libraries = ["-luring"] if source.stem == "_uring" else []
        flags = ["-shared", "-fPIC", "-O0", "-g1", "-w", "-D_GNU_SOURCE", *SANITIZE]
        includes = [f"-I{sysconfig.get_path('include')}", f"-I{package}"]
        output = ["-o", source.with_suffix(".so")]
        subprocess.run(["gcc", *flags, *includes, translated, *output, *libraries], check=True)


def fuzz(arguments):
    from emberfs.storage import _reads
    from tests.fuzz.targets import TARGETS

    assert b"__asan_report" in Path(_reads.__file__).read_bytes(), "not the sanitized build"
    for target in TARGETS:
        fared = target(random.Random(arguments.seed), arguments.rounds)
        print(target.__name__, dict(fared), flush=True)
        assert len(fared) > 1, "every input ended the same way"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--built", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.built:
        return fuzz(arguments)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch))
        env = {
            **os.environ,
            "PYTHONPATH": scratch,
            "PYTHONMALLOC": "malloc",  # So that the sanitizer sees the bounds of bytes objects.
            "LD_PRELOAD": runtime,
            "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter leaves much behind at exit.
        }
        command = [sys.executable, "-m", "tests.fuzz", "--built", *sys.argv[1:]]
        return subprocess.run(command, env=env, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
