"""What a fake driver reads from an image: whether it loads, and each kernel's limits."""

import ctypes
import json
import math
import os
import re
import struct
from dataclasses import dataclass

import fake_shelf
from fake_driver import Status

from tilefarm.codegen.kernel import CompileError
from tilefarm.codegen.llvm import amdgpu
from tilefarm.codegen.native import instruments, peaks

INVALID_IMAGE, NO_BINARY, INVALID_PTX, UNSUPPORTED_PTX_VERSION, NOT_FOUND = 200, 209, 218, 222, 500
# The driver that first read each version of PTX, from the release notes in PTX's manual.
PTX_SINCE = {"8.0": 12000, "8.1": 12010, "8.2": 12020, "8.3": 12030, "8.4": 12040, "8.5": 12050}
PTX_SINCE |= {"8.6": 12070, "8.7": 12080, "8.8": 12090, "9.0": 13000, "9.1": 13010}
CUBINS_SINCE = 13000  # Those of the toolkit that tilefarm installs.


@dataclass(frozen=True)
class Image:
    data: bytes
    ptx: str  # empty for an AMD code object
    subgroup_size: int
    record: dict  # from the shelf


@dataclass(frozen=True)
class Function:
    image: Image
    name: str
    fault: dict  # what goes wrong on purpose, by the workgroup's size along x


IMAGES, FUNCTIONS = [], []


def _require(condition, code, reason):
    if not condition:
        raise Status(code, reason)


def _bytes_at(address):
    """A driver is told no length. PTX ends at a zero, and an ELF file with its last table."""
    if ctypes.string_at(address, 4) != b"\x7fELF":
        return ctypes.string_at(address)
    segments, sections, *sizes = struct.unpack("<32xQQ6x4H", ctypes.string_at(address, 62))
    size = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
    return ctypes.string_at(address, size)


def _checked_ptx(data, record, chip, driver):
    cubin = data.startswith(b"\x7fELF")
    text = record.get("asm", "") if cubin else data.decode(errors="replace")
    text = re.sub(r"//.*", "", text)
    version = re.search(r"\.version\s+(\d+\.\d+)", text)
    target = re.search(r"\.target\s+sm_(\d+)(a?)", text)
    _require(version and target, INVALID_IMAGE, "this is neither PTX nor a known cubin")
    wanted, present = int(target[1]), int(chip.removeprefix("sm_"))
    fits = wanted == present if target[2] else wanted <= present
    if cubin:
        _require(driver >= CUBINS_SINCE, INVALID_IMAGE, "the cubin is newer than the driver")
        _require(fits and wanted // 10 == present // 10, NO_BINARY, f"no cubin for {chip}")
    else:
        since = PTX_SINCE.get(version[1], 0 if float(version[1]) < 8 else math.inf)
        _require(driver >= since, UNSUPPORTED_PTX_VERSION, f"PTX {version[1]} is too new")
        _require(fits, INVALID_PTX, f"this PTX is not for {chip}")
    return text


def load(address, chip, driver, number):
    data, chip = _bytes_at(address), chip.decode()
    record = fake_shelf.get(data)
    if chip.startswith("sm_"):
        image = Image(data, _checked_ptx(data, record, chip, driver), 32, record)
    else:
        _require(b"AMDGPU\0\0" in data, INVALID_IMAGE, "this is no code object")
        _require(chip.encode() in data, NO_BINARY, f"the code object is not for {chip}")
        image = Image(data, "", 64 if chip.startswith("gfx9") else 32, record)
    if image not in IMAGES:
        IMAGES.append(image)
    number[0] = IMAGES.index(image)


def _describe_ptx(image, name, facts):
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*(?:\(([^)]*)\)|\s)([^{{]*)\{{", image.ptx)
    _require(entry, NOT_FOUND, f"there is no kernel {name}")
    body = image.ptx[entry.end() :].partition(".entry")[0]

    def directive(word):
        found = re.search(rf"\.{word}\s+([\d, ]+)", entry[2])
        return (*map(int, found[1].split(",")), 1, 1)[:3] if found else (0, 0, 0)

    arrays = re.findall(r"\.shared\s+(?:\.align \d+\s+)?\.[a-z](\d+)\s+(\S+?)\[(\d+)\]", image.ptx)
    facts.static_shared = sum(int(bits) // 8 * int(n) for bits, each, n in arrays if each in body)
    resources = image.record.get("resources", {})
    facts.registers = int(os.environ.get("FAKE_CUDA_REGISTERS") or resources.get("registers", 32))
    facts.local_bytes = resources.get("spill_bytes", 0)
    facts.required[:], facts.cluster[:] = directive("reqntid"), directive("reqnctapercluster")
    bound = math.prod(directive("maxntid")) or math.prod(facts.required) or 1024
    facts.most_threads = min(bound, 65536 // max(facts.registers, 1) // 32 * 32)
    return [int(bits) // 8 for bits in re.findall(r"\.param\s+\.[busf](\d+)", entry[1] or "")]


def _describe_code_object(image, name, facts):
    try:
        kernel = amdgpu.metadata(image.data, name)
    except CompileError as error:
        raise Status(NOT_FOUND, error) from None
    facts.registers, facts.local_bytes = (
        kernel[".vgpr_count"],
        kernel[".private_segment_fixed_size"],
    )
    facts.static_shared = kernel[".group_segment_fixed_size"]
    facts.most_threads = kernel[".max_flat_workgroup_size"]
    return [a[".size"] for a in kernel.get(".args", []) if "hidden" not in a[".value_kind"]]


def describe(number, name, out):
    image, name, facts = IMAGES[number], name.decode(), out.contents
    widths = (_describe_ptx if image.ptx else _describe_code_object)(image, name, facts)
    facts.arguments, facts.widths[: len(widths)] = len(widths), [min(n, 8) for n in widths]
    # A sweep needs its baseline, and a worker its own kernels.
    own = name in (instruments.EMPTY, instruments.FLUSH, peaks.NAME)
    spared = own or image.record.get("generator") == "iree"
    faults = {} if spared else json.loads(os.environ.get("FAKE_GPU_FAULTS", "{}"))
    facts.refused_threads = next((int(n) for n, what in faults.items() if what == "refuse"), 0)
    if (function := Function(image, name, faults)) not in FUNCTIONS:
        FUNCTIONS.append(function)
    facts.number = FUNCTIONS.index(function)
