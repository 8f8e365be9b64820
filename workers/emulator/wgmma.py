"""`wgmma`, as the PTX manual describes it.

A product is computed when it starts. Until a wait covers it, its operands count as being read, and
its registers hold NaNs that name the real sums. So a missing wait gives a race or a wrong result.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import llvmlite.binding as llvm
import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.codegen.llvm import backend
from tilefarm.workers.emulator import tensor_core
from tilefarm.workers.emulator.cluster import LANES, Warp
from tilefarm.workers.emulator.errors import NotEmulated, Violation
from tilefarm.workers.emulator.ordering import ASYNCHRONOUS, CELL_BYTES
from tilefarm.workers.emulator.tma import swizzled

ROWS = STEPS = 16  # of a warp's share
# A placeholder is this NaN, with a product's number and then a register's in its low bytes.
_PLACEHOLDER, _REMEMBERED = 0x7FA5, 256

_MULTIPLY = """
define void @multiply(ptr %a, ptr %b, ptr %sums, i64 %columns) {{
entry:
  %count = shl i64 %columns, 4
  br label %next
next:
  %i = phi i64 [0, %entry], [%later, %next]
  %row = and i64 %i, 15
  %column = lshr i64 %i, 4
  %x.p = getelementptr [16 x float], ptr %a, i64 %row
  %y.p = getelementptr [16 x float], ptr %b, i64 %column
  %sum.p = getelementptr float, ptr %sums, i64 %i
  %x = load <16 x float>, ptr %x.p, align 4
  %y = load <16 x float>, ptr %y.p, align 4
  %old = load float, ptr %sum.p
  %new = call float @emu.dot.{dtype}(<16 x float> %x, <16 x float> %y, float %old)
  store float %new, ptr %sum.p
  %later = add i64 %i, 1
  %more = icmp ult i64 %later, %count
  br i1 %more, label %next, label %done
done:
  ret void
}}"""


@functools.cache
def _multiplier(dtype: str) -> tuple[object, Callable[..., None]]:
    text = tensor_core.define("sm_90", dtype) + _MULTIPLY.format(dtype=dtype)
    host = backend.machine(llvm.get_process_triple(), llvm.get_host_cpu_name())
    return backend.procedure(str(backend.optimise(text, host)), "multiply", *[ctypes.c_int64] * 4)


@functools.cache
def _floats(dtype: str) -> np.ndarray:
    """The value of each of the 65,536 patterns of bits of a 16-bit type."""
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(dtypes.NUMPY[dtype]).astype(np.float32)


@functools.lru_cache(maxsize=1024)
def _cells(descriptor: int, first: int, count: int, transposed: bool) -> np.ndarray:
    """Where `count` rows or columns of an operand lie, each with its 16 steps of k."""
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    if not descriptor >> 62:
        raise NotEmulated("the emulator has only swizzled operands of wgmma")
    line = 256 >> (descriptor >> 62)
    outer, k = np.arange(first, first + count)[:, None], np.arange(STEPS)
    if transposed:
        panel, within = np.divmod(outer * CELL_BYTES, line)
        addresses = panel * leading + within + k // 8 * stride + k % 8 * line
    else:
        addresses = outer // 8 * stride + outer % 8 * line + k * CELL_BYTES
    return swizzled(start + addresses, line) // CELL_BYTES


@functools.cache
def _positions(registers: int) -> np.ndarray:
    """For each register and lane, `16 * column + row` of the sum that it holds."""
    i, lane = np.arange(registers)[:, None], np.arange(LANES)
    return (i // 4 * 8 + lane % 4 * 2 + i % 2) * ROWS + lane // 4 + i // 2 % 2 * 8


@dataclass
class _Group:
    """The products between two commits, which one wait finishes together."""

    products: list[int] = field(default_factory=list)
    cells: list[np.ndarray] = field(default_factory=list)  # that they read


class Products:
    """The products of one warp."""

    def __init__(self, warp: Warp) -> None:
        self.warp, self.fenced = warp, False
        self._started = 0
        self._sums = np.zeros((_REMEMBERED, 128, LANES), np.uint32)
        self._groups = [_Group()]  # The last is not committed.

    @property
    def under_way(self) -> bool:
        return any(group.products for group in self._groups)

    def _placeholders(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of the first registers are placeholders, and the product and register of each."""
        words = self.warp.requests[0, :count]
        (which,) = np.nonzero(words >> 16 == _PLACEHOLDER)
        return which, words[which] >> 8 & 0xFF, words[which] & 0xFF

    def operand(self, descriptor: int, first: int, count: int, transposed: int) -> np.ndarray:
        """The bits of `count` rows or columns in shared memory, which now count as being read."""
        cells, memory = _cells(descriptor, first, count, bool(transposed)), self.warp.group.memory
        memory.check_read(cells, self.warp.clock[ASYNCHRONOUS])
        memory.being_read[cells] += 1
        self._groups[-1].cells.append(cells)
        return memory.cells[cells]

    def rows_in_shared_memory(self, descriptor: int, transposed: int) -> np.ndarray:
        """This warp's 16 rows of a left operand that a descriptor names."""
        top = self.warp.group.warps.index(self.warp) % 4 * ROWS
        return self.operand(descriptor, top, ROWS, transposed)

    def rows_in_registers(self, words: list[int]) -> np.ndarray:
        """This warp's 16 rows of a left operand that its lanes hold in these words.

        A lane holds the elements of these 16 by 16 that it would hold of as many sums.
        """
        halves = np.ascontiguousarray(self.warp.requests[:, words], np.uint32).view(np.uint16)
        by_column = np.empty(ROWS * STEPS, np.uint16)
        by_column[_positions(8)] = halves.T
        return by_column.reshape(STEPS, ROWS).T.copy()

    def start(self, dtype: str, left: np.ndarray, right: np.ndarray, adds: int) -> None:
        """Compute one product, and leave placeholders for its sums.

        The sums are the first words of each request. Unless `adds`, they start at zero.
        """
        requests, columns, count = self.warp.requests, len(right), len(right) // 2
        registers = requests[:, :count].T.astype(np.uint32)
        which, product, register = self._placeholders(count)
        if len(which) < count and not self.fenced:
            raise Violation("wgmma takes registers that no wgmma.fence has ordered")
        registers[which] = self._sums[product, register]
        a, b = _floats(dtype)[left], _floats(dtype)[right]
        sums = np.zeros(ROWS * columns, np.uint32)
        if adds:
            sums[_positions(count)] = registers
        _multiplier(dtype)[1](a.ctypes.data, b.ctypes.data, sums.ctypes.data, columns)
        number, self._started = self._started % _REMEMBERED, self._started + 1
        self._sums[number, :count] = sums[_positions(count)]
        self._groups[-1].products.append(number)
        requests[:, :count] = (_PLACEHOLDER << 16 | number << 8) + np.arange(count)

    def commit(self) -> None:
        self._groups.append(_Group())
        self.fenced = False

    def wait(self, newest: int) -> None:
        """Finish all committed groups but the `newest`, and hand over the sums that are ready."""
        warp, memory = self.warp, self.warp.group.memory
        while len(self._groups) > newest + 1:
            for cells in self._groups.pop(0).cells:
                memory.being_read[cells] -= 1
                memory.note_read(cells, warp.agent, warp.now)
        which, product, register = self._placeholders(warp.requests.shape[1])
        ready = ~np.isin(product, [number for group in self._groups for number in group.products])
        warp.requests[:, which[ready]] = self._sums[product[ready], register[ready]].T
