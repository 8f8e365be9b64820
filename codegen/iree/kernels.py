"""IREE's kernel for a dispatch, its own or a steered one, in the form in which ours are timed."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilefarm.codegen.domain import Config
from tilefarm.codegen.iree import readback, steering
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.llvm import amdgpu, nvptx
from tilefarm.codegen.program import Site
from tilefarm.codegen.targets import Target


def build(site: Site, target: Target, flags: Sequence[str], config: Config) -> Kernel:
    """Have IREE compile one dispatch with this config. An empty config gives the baseline."""
    configured = steering.family_of(site, config).source(config) if config else ""
    with tempfile.TemporaryDirectory() as folder:

        def dumped(*endings: str) -> bytes:
            paths = sorted(p for p in Path(folder).iterdir() if p.name.endswith(endings))
            return paths[0].read_bytes()

        alone = [
            "--compile-mode=hal-executable",
            f"--iree-hal-dump-executable-intermediates-to={folder}",
            f"--iree-hal-dump-executable-binaries-to={folder}",
        ]
        built = readback.build((configured or site.source).encode(), [*flags, *alone], site.name)
        binary = built.data
        llvm, asm = dumped(".optimized.ll").decode(), dumped(".s", ".ptx", ".rocmasm").decode()
        symbol, cubin, resources = site.name, b"", dict[str, int]()
        if target.kind == "cuda":
            symbol, binary = nvptx.symbol_of(site.name), asm.encode()
            cubin, resources = nvptx.assemble(binary, target.chip)
        elif target.kind == "hip":
            binary = dumped(".hsaco")
            resources = amdgpu.resources_of(binary)
    applied = readback.applied(built.executables[site.shell.executable])
    if target.is_gpu:
        resources["shared_bytes"] += applied.shared_bytes
    return Kernel(
        "iree",
        symbol,
        applied.geometry,
        binary,
        llvm,
        asm,
        cubin,
        applied.shared_bytes,
        resources,
        configured,
    )
