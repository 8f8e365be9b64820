"""How to launch two kernels that IREE made for a real model, as a sweep's `baseline`.

Inside a model they also receive buffer offsets, so their constants are in other places.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilefarm.codegen import source
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.source.recipe import File, Recipe
from tilefarm.codegen.targets import Target


def _kernel(text: str, chip: str, count: int, shared: int, constants: Sequence[int]) -> Kernel:
    file = File("dump", text.encode())
    language = source.language_of(file)
    (name,) = source.compiler(language).kernels(text)
    size = tuple(map(str, source.compiler(language).declared_size(text, name)))
    recipe = Recipe(language, name, (file,), workgroup_size=size, workgroup_count=(str(count),))
    # IREE has optimised its IR already.
    recipe = replace(recipe, shared_bytes=str(shared), options=("-O0",))
    return replace(source.build(recipe, Target("cuda", chip), {}, {}), constants=tuple(constants))


def linear(text: str, chip: str, launch: Launch) -> Kernel:
    """From a fragment of LLVM IR: one workgroup for each output."""
    return _kernel(text, chip, launch.workload[0] * 3584, 112, [0, 0, 0, 0, *launch.constants])


def flat_index(text: str, chip: str, launch: Launch) -> Kernel:
    """From PTX with no header: 32 threads, one element each."""
    constants = [0, 0, *launch.constants[6:], *launch.constants[:6]]
    return _kernel(text, chip, -(-launch.workload[0] // 32), 0, constants)
