"""PTX, whole or as an excerpt with no header."""

import contextlib
import math
import re

from tilefarm.codegen.kernel import CompileError, Kernel
from tilefarm.codegen.llvm import nvptx
from tilefarm.codegen.source.recipe import Recipe, Unit
from tilefarm.codegen.targets import Target

NEWEST_VERSION = "9.0"  # that ptxas 13.0 reads; it has every instruction of the older ones
# Those of CUDA 12.0 and 12.8. A driver refuses a version that is newer than itself.
_OLDER_VERSIONS = ("8.0", "8.7")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)\{")
_PARAMETER = re.compile(r"\.([busf])(\d+)\b(.*?)(?:\[(\d+)\])?\s*$", re.S)


def version(recipe: Recipe) -> str:
    return f"ptxas {nvptx.ptxas_version()}"


def _entries(text: str) -> dict[str, tuple[str, str]]:
    """Each kernel's parameters and directives."""
    return {name: (a, b) for name, a, b in _ENTRY.findall(re.sub("//.*", "", text))}


def kernels(text: str) -> list[str]:
    return list(_entries(text))


def parameters(text: str) -> dict[str, str]:
    """The list of each kernel's parameters, as it is written."""
    return {name: taken for name, (taken, _) in _entries(text).items()}


def declared_size(text: str, name: str) -> tuple[int, ...]:
    """The workgroup size in a kernel's `.maxntid` or `.reqntid`, or nothing if it has neither."""
    found = re.search(r"\.(?:max|req)ntid\s+([\d, \t]+)", _entries(text).get(name, ("", ""))[1])
    return tuple(map(int, re.findall(r"\d+", found[1]))) if found else ()


def completed(text: str, target: Target) -> tuple[str, list[str]]:
    """PTX that assembles, and what was done to it. It asks for as old a driver as it can."""
    if re.search(r"(?m)^[ \t]*\.version\b", text):  # Its own version stays.
        return _with_header(text, target, NEWEST_VERSION)
    for older in _OLDER_VERSIONS:
        with contextlib.suppress(CompileError):  # An error of its own shows at the newest version.
            attempt = _with_header(text, target, older)
            nvptx.assemble(attempt[0].encode(), target.chip)
            return attempt
    return _with_header(text, target, NEWEST_VERSION)


def _with_header(text: str, target: Target, version: str) -> tuple[str, list[str]]:
    """The PTX with all three directives of a header, and a note of those that were added."""
    usual = {"version": version, "target": target.chip, "address_size": "64"}
    header, done = [], []
    for directive, value in usual.items():
        pattern = rf"(?m)^[ \t]*\.{directive}[ \t]+([^\n/]+)"
        if found := re.search(pattern, text):
            text = re.sub(pattern, "", text, count=1)
        else:
            done.append(f".{directive} {value}")
        header.append(f".{directive} {found[1] if found else value}")
    # On one line, so that ptxas counts lines as the user's editor does.
    return f"{' '.join(header)} {text}\n", [f"added {', '.join(done)}"] if done else []


def repair(unit: Unit) -> list[str]:
    """Say what is added to the PTX before it is assembled."""
    return completed(unit.text, unit.target)[1]


def check(unit: Unit, text: str, symbol: str) -> None:
    """Hold the sweep's arguments and workgroup size against what the kernel declares."""
    if symbol not in (entries := _entries(text)):
        raise CompileError(f"no kernel is called {symbol}; there are: {', '.join(entries)}")
    taken, directives = entries[symbol]
    found = []
    for match in filter(None, map(_PARAMETER.search, taken.split(","))):
        letter, bits, rest, count = match.groups()
        kind = "float" if letter == "f" else "pointer" if ".ptr" in rest else None
        kind = "integer" if letter in "us" and int(bits) < 64 else kind
        found.append((int(bits) // 8 * int(count or 1), kind))
    unit.check_signature(found)
    if (size := declared_size(text, symbol)) and unit.recipe.workgroup_size:
        exact = ".reqntid" in directives
        fits = unit.size == (*size, 1, 1)[:3] if exact else math.prod(unit.size) <= math.prod(size)
        if not fits:
            allowed = f"{'only' if exact else 'at most'} {list(size)}"
            raise CompileError(f"{symbol} allows {allowed} threads, not {list(unit.size)}")


def kernel(unit: Unit, text: str, llvm: str = "") -> Kernel:
    """Assemble whole PTX, and check it against the sweep. `llvm` is the IR that it came from."""
    cubin, resources = nvptx.assemble(text.encode(), unit.target.chip, unit.name)
    check(unit, text, unit.name)
    return unit.gpu_kernel(unit.name, resources, text.encode(), llvm, text, cubin)


def build(unit: Unit) -> Kernel:
    return kernel(unit, completed(unit.text, unit.target)[0])
