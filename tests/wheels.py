"""Builds distributions with setuptools itself, so that no test needs a package index."""

import subprocess
import sys
import zipfile

import pytest


def build(hook, project, out):
    """The file that a hook of the build backend, such as `build_wheel`, makes of a project."""
    pytest.importorskip("setuptools", minversion="77")
    code = f"from setuptools import build_meta; build_meta.{hook}({str(out)!r})"
    done = subprocess.run(
        [sys.executable, "-P", "-c", code], cwd=project, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (made,) = out.iterdir()
    return made


def unpack(wheel, folder):
    """For a wheel of pure Python with no scripts, this is all that an installer does."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder
