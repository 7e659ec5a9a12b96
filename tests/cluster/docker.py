"""Runs programs, and fails with what they said."""

import json
import subprocess


def run(*command, **options):
    """Returns its standard output."""
    options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, **options}
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, errors="replace", **options
    )
    said = f"{done.stdout[-6000:]}\n{(done.stderr or '')[-6000:]}"
    assert done.returncode == 0, f"{done.args} exited with {done.returncode}:\n{said}"
    return done.stdout


def docker(*arguments, **options):
    return run("docker", *arguments, **options)


def inspect(name):
    return json.loads(docker("inspect", name))[0]
