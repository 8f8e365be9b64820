"""Which software a machine has. The nodes of a farm, and cached kernels, must agree on it."""

import contextlib
import functools
import hashlib
import importlib.metadata
from pathlib import Path

import tilefarm
from tilefarm import codegen, registry, workers
from tilefarm.codegen.revision import REVISION

KERNELS = "kernel revision"  # Runs that do not have it are of revision 1.
# What kernels are built and run with.
PACKAGES = ("llvmlite", "iree-base-compiler", "iree-base-runtime", "nvidia-cuda-nvcc")


@functools.cache
def code() -> str:
    """A hash of what workers run. It tells two checkouts of one version apart."""
    digest = hashlib.sha256()
    for package in (codegen, workers):
        for path in sorted(Path(*package.__path__).rglob("*")):
            if path.suffix in (".py", ".ll"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def versions() -> dict[str, str]:
    """The versions of tilefarm and its kernels, of each plug-in, and of each installed package."""
    found = {"tilefarm": f"{tilefarm.__version__}+{code()}", KERNELS: str(REVISION)}
    found |= registry.packages()
    for name in PACKAGES:
        # `lacking` names a missing package, wherever that matters.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def lacking(theirs: dict[str, str]) -> str:
    """How another machine's `versions` fall short of this one's. Empty if they do not."""
    return "; ".join(
        f"it needs {name} {version}, and has {theirs.get(name, 'none')}"
        for name, version in versions().items()
        if theirs.get(name) != version
    )
