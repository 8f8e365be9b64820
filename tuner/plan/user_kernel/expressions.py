"""The sizes of a `kernel:` sweep, and the expressions that use them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tilefarm.codegen.source import formula
from tilefarm.codegen.source.formula import Formula
from tilefarm.errors import InputError, suggest
from tilefarm.tuner.plan.sizes import labelled
from tilefarm.tuner.sweep.loader import SweepFile
from tilefarm.tuner.sweep.value_types import LARGEST_SIZE, identifier
from tilefarm.tuner.sweep.yaml_reader import Place


@dataclass(frozen=True)
class KernelSize:
    """One entry of `sizes` for a user's kernel: a value for each name."""

    label: str
    weight: float
    values: dict[str, float]


def sizes_of(file: SweepFile, default: Mapping[str, float] = {}) -> list[KernelSize]:
    """The sweep's sizes, or else `default`. All must have the same names."""
    entries = file.sweep.sizes or [dict(default)]
    names = [name for name in entries[0] if name != "weight"]

    def settle(place: Place, given: dict[str, float]) -> dict[str, float]:
        if set(given) != set(names):
            raise file.error(place, f"should have the names that the first has: {', '.join(names)}")
        for name, value in given.items():
            with file.blamed((*place, name)):
                identifier(name)
            if not abs(value) <= LARGEST_SIZE:
                raise file.error((*place, name), f"should be at most 2^40, not {value}")
        return {n: int(given[n]) if given[n] == int(given[n]) else given[n] for n in names}

    return [KernelSize(*each) for each in labelled(file, entries, settle)]


def known(file: SweepFile, place: Place, formulas: Iterable[Formula], names: Iterable[str]) -> None:
    """Refuse an expression that uses a name outside `names`."""
    options = list(names)
    for name in sorted({name for each in formulas for name in each.names} - set(options)):
        hint = suggest(name, options) if options else "Give it a value under `sizes`."
        if name in file.sweep.space:
            hint = "It is a parameter, and this must be the same for every config."
        raise file.error(place, f"{name} has no value here. {hint}")


def evaluate(
    file: SweepFile, place: Place, given: object, names: Mapping[str, Any], whole: bool = False
) -> Any:
    """The value of a number or an expression at `place` in the sweep. Errors name its line."""
    if not isinstance(given, str) and not (whole and isinstance(given, float)):
        return given
    with file.blamed(place):
        parsed = formula.parse(str(given))
    known(file, place, [parsed], names)
    with file.blamed(place):
        if isinstance(value := parsed.whole(names) if whole else parsed(names), str):
            raise InputError(f"should be a number, not {value!r}")
    return value
