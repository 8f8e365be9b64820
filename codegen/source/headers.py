"""Headers that kernels include out of habit, and that the run-time compilers do not have."""

from pathlib import Path

_BUILT_IN = (
    *("cuda.h", "cuda_runtime.h", "device_launch_parameters.h", "hip/hip_runtime.h"),
    *("hip/hip_fp16.h", "math.h", "cmath", "stdio.h", "cstdio", "stddef.h", "cstddef"),
)
_INTEGERS = "#pragma once\ntypedef unsigned long long uintptr_t;\n" + "".join(
    f"typedef signed {kind} int{bits}_t;\ntypedef unsigned {kind} uint{bits}_t;\n"
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
)


def stand_ins(root: Path) -> str:
    """Write them beside the kernel's folder, and give the option that finds them."""
    folder = root.with_name("headers")
    (folder / "hip").mkdir(parents=True)
    for name in _BUILT_IN:
        (folder / name).touch()
    for name in ("stdint.h", "cstdint"):
        (folder / name).write_text(_INTEGERS)
    return f"-I{folder}"
