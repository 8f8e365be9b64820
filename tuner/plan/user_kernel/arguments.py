"""Settles the arguments of a user's kernel at each size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.errors import InputError, unreadable
from tilefarm.tuner.plan.user_kernel.expressions import KernelSize, evaluate
from tilefarm.tuner.sweep.loader import SweepFile
from tilefarm.tuner.sweep.schema import KernelArgument
from tilefarm.tuner.sweep.yaml_reader import Place
from tilefarm.workers.checking.case import MAX_BYTES
from tilefarm.workers.checking.user_case import Argument

DEFAULT_HIGH = 100  # Integers with no `high` are below this.


@dataclass(frozen=True)
class Setup:
    """The arguments at one size, and the names that expressions may use there."""

    size: KernelSize
    arguments: tuple[Argument, ...] | None
    names: dict[str, float]


class Arguments:
    """Settles a sweep's `arguments` at each size. Each `.npy` file is read once for them all."""

    def __init__(self, file: SweepFile, listed: Sequence[KernelArgument]) -> None:
        self.file, self.listed = file, listed
        self._files: dict[str, bytes] = {}
        for position, entry in enumerate(listed):
            if entry.name in [other.name for other in listed[:position]]:
                raise file.error(("kernel", "arguments", position), f"{entry.name} is listed twice")

    def settle(self, size: KernelSize) -> tuple[tuple[Argument, ...], dict[str, float]]:
        """The arguments, and the names that expressions may use: the sizes and the scalars."""
        names, found, room = dict(size.values), dict[int, Argument](), MAX_BYTES
        for position, entry in sorted(enumerate(self.listed), key=lambda pair: pair[1].is_array):
            place = ("kernel", "arguments", position)
            if entry.is_array:
                found[position] = array = self._array(place, entry, names, room)
                room -= array.size
                continue
            if entry.value is None and entry.name not in names:
                raise self.file.error(place, "needs a `value`, a `shape` or a `file`")
            given = entry.name if entry.value is None else entry.value
            value = self._number((*place, "value"), given, entry.dtype, names)
            if names.setdefault(entry.name, value) != value:
                raise self.file.error(
                    (*place, "value"), f"`sizes` gives {entry.name} another value"
                )
            found[position] = Argument(entry.name, entry.dtype, value=value)
        return tuple(found[position] for position in sorted(found)), names

    def _number(self, place: Place, given: object, dtype: str, names: Mapping[str, float]) -> Any:
        """The value of a number or an expression, which must fit in `dtype`."""
        kind = dtypes.ELEMENTS[dtype]
        value = evaluate(self.file, place, given, names, dtypes.is_whole(kind))
        limits = np.iinfo(kind) if kind.kind in "iu" else None
        if dtypes.is_whole(kind):
            fits = limits.min <= value <= limits.max if limits else value in (0, 1)
        else:
            fits = not float(ml_dtypes.finfo(kind).max) < abs(value) < math.inf
        if not fits:
            raise self.file.error(place, f"{value} does not fit in {dtype}")
        return value

    def _array(
        self, place: Place, entry: KernelArgument, names: Mapping[str, float], room: int
    ) -> Argument:
        """An array argument at one size. It may take at most `room` bytes."""
        axes = enumerate(entry.shape or ())
        shape = tuple(evaluate(self.file, (*place, "shape", i), n, names, True) for i, n in axes)
        if min(shape, default=0) < 0:
            raise self.file.error((*place, "shape"), f"{list(shape)} has a negative size")
        array = Argument(entry.name, entry.dtype, shape, entry.access)
        if entry.file:
            with self.file.blamed((*place, "file")):
                array = self._loaded(array, self.file.resolve(entry.file), entry.shape is None)
        if array.size > room:
            total = f"{(MAX_BYTES - room + array.size) / 2**30:,.1f} GiB"
            raise self.file.error(place, f"the arrays take {total}; the limit is {MAX_BYTES >> 30}")
        return array if entry.file else self._filled(place, entry, array, names)

    def _loaded(self, array: Argument, path: Path, any_shape: bool) -> Argument:
        """The array with the shape of a `.npy` file, whose header must agree with the sweep."""
        try:
            stored = np.lib.format.open_memmap(path, "r")  # This reads only the header.
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, EOFError) as error:
            raise InputError(f"cannot read {path}: not a .npy file of numbers: {error}") from None
        raw = stored.dtype.kind == "V" == array.kind.kind  # numpy saves bfloat16 as plain bytes.
        if (stored.itemsize != array.kind.itemsize) if raw else (stored.dtype.name != array.dtype):
            raise InputError(f"{path} holds {stored.dtype.name}, not {array.dtype}")
        if not any_shape and stored.shape != array.shape:
            raise InputError(f"{path} has the shape {list(stored.shape)}")
        return replace(array, shape=stored.shape, fill="file")

    def with_files(self, arguments: Sequence[Argument]) -> tuple[Argument, ...]:
        """The arguments with their files' contents.

        Reading them comes last, so that a refusal does not wait for it.
        """
        for entry in self.listed:
            if entry.file and entry.name not in self._files:
                self._files[entry.name] = self.file.resolve(entry.file).read_bytes()
        return tuple(replace(each, npy=self._files.get(each.name, b"")) for each in arguments)

    def _filled(
        self, place: Place, entry: KernelArgument, array: Argument, names: Mapping[str, float]
    ) -> Argument:
        """The array with its `fill` settled, all of whose values must fit in its type."""
        whole = dtypes.is_whole(array.kind)
        ranged = whole or entry.low is not None or entry.high is not None
        fill = entry.fill if entry.fill is not None else "uniform" if ranged else "normal"
        if not isinstance(fill, str):
            return replace(array, value=self._number((*place, "fill"), fill, array.dtype, names))
        if fill == "normal" and ranged:
            raise self.file.error(
                (*place, "fill"), "`normal` is for floats with no `low` or `high`"
            )
        low = self._number((*place, "low"), entry.low or 0, array.dtype, names)
        usual = 2 if array.dtype == "bool" else low + DEFAULT_HIGH if whole else low + 1
        high = evaluate(
            self.file, (*place, "high"), usual if entry.high is None else entry.high, names, whole
        )
        step = evaluate(self.file, (*place, "step"), entry.step, names, whole)
        if fill == "uniform" and not -math.inf < low < high < math.inf:
            raise self.file.error(place, f"`low`, {low}, should be below `high`, {high}")
        last = low + step * max(0, math.prod(array.shape or ()) - 1)
        if fill == "uniform":
            last = high - 1 if whole else high
        if fill != "normal":
            self._number(place, last, array.dtype, names)  # This refuses one that does not fit.
        return replace(array, fill=fill, value=low, high=high, step=step)


def setups_of(
    file: SweepFile, listed: Sequence[KernelArgument] | None, sizes: Sequence[KernelSize]
) -> list[Setup]:
    """The arguments and the names at each size."""
    if listed is None:
        return [Setup(size, None, dict(size.values)) for size in sizes]
    arguments = Arguments(file, listed)
    settled = [(size, *arguments.settle(size)) for size in sizes]
    return [Setup(size, arguments.with_files(found), names) for size, found, names in settled]
