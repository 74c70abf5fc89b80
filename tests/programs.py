"""Runs the external programs that Demur is deployed or checked with. A test is skipped if its program is missing."""

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[1]
TIMEOUT_S = 120  # only keeps a failing test from hanging


def find_program(name):
    """Return the path of the executable `name`, or skip the test."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        pytest.skip(f"needs {name}: .ci/run shows how to install it")
    return path


def run_program(name, *arguments, **options):
    """Run a program that must succeed, and return its standard output followed by its standard error."""
    process = subprocess.run(
        [find_program(name), *map(str, arguments)], capture_output=True, timeout=TIMEOUT_S, **options
    )
    output = (process.stdout + process.stderr).decode(errors="replace")
    assert process.returncode == 0, output
    return output


@contextmanager
def start_program(name, *arguments, **options):
    """Run a program in the background, and yield a function that returns its output so far."""
    command = [find_program(name), *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
        try:
            yield Path(log.name).read_text
        finally:
            process.terminate()


def wait_until(predicate, read_log=str):
    """Poll `predicate` and return its first true value. On timeout, fail with the text from `read_log`."""
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if value := predicate():
                return value
        time.sleep(0.03)
    pytest.fail(f"The condition was not met within {TIMEOUT_S} s.\n{read_log()}")


def extract_commit(commit, directory, *paths):
    """Extract `paths` of the repository at `commit` into `directory`, or skip the test if the history lacks it."""
    archive = subprocess.run([find_program("git"), "archive", commit, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history contains {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="data")
    return directory
