"""The schema of a sweep."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tilefarm.codegen import targets
from tilefarm.errors import InputError

T = TypeVar("T")

LARGEST_SIZE = 2**40
LONGEST_SECONDS = 14 * 24 * 3600
_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?) *([a-z]+) *"


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    parts = re.findall(_PART, text) if len(text) < 40 and re.fullmatch(f"({_PART})+", text) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{value!r} is not a duration such as 90s, 10m or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def _target(name: str) -> str:
    try:
        return targets.check_name(name)
    except InputError as error:
        raise ValueError(str(error)) from None


def _scalar(*kinds: type, wanted: str) -> AfterValidator:
    """One error for a value of several possible types, where a union would give one for each."""

    def check(value: object) -> object:
        if type(value) not in kinds:
            raise ValueError(f"should be {wanted}, not {value!r:.40}")
        return value

    return AfterValidator(check)


def _scoped(value: object) -> object:
    """One file of weights alone has the scope that IREE's importers give."""
    return {"model": value} if isinstance(value, str) else value


def _folder_name(name: str) -> str:
    if "/" in name or "\0" in name or name in ("", ".", ".."):
        raise ValueError("names a folder, so it cannot be empty or hold a /")
    return name


# One value may stand for a list of one.
Several = Annotated[
    list[T], BeforeValidator(lambda v: list(v) if isinstance(v, list | tuple | range) else [v])
]
Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=LONGEST_SECONDS)]
Dimension = Annotated[Any, _scalar(int, str, wanted="a whole number or a name")]
Number = Annotated[Any, _scalar(int, float, wanted="a number")]
Setting = Annotated[Any, _scalar(int, str, bool, wanted="a whole number, a word, true or false")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Input(Section):
    shape: list[Dimension] | None = None
    value: Annotated[Any, _scalar(int, float, str, wanted="a number or a name")] = None
    file: str | None = None


class Budget(Section):
    trials: int | None = Field(default=None, ge=1)
    time: Duration | None = None
    timeout: Duration = 60.0
    stall: int | None = Field(default=None, ge=1)  # trials without a gain
    roofline: float | None = Field(default=None, gt=0, le=1)  # a share of it
    wait: Duration = 300.0  # for a device, when a card has none left


class Search(Section):
    seed: int = Field(default=0, ge=0, lt=2**31)
    sampler: Any = None


class Timing(Section):
    cache: Literal["cold", "warm"] | None = None


class Tolerance(Section):
    rtol: float = Field(default=0, ge=0)
    atol: float = Field(default=0, ge=0)


class Sweep(Section):
    name: Annotated[str, AfterValidator(_folder_name)] | None = None
    input: str | None = None
    recorded: str | None = None
    history: Several[str] = []
    function: str | None = None
    inputs: dict[Dimension, Input] = {}
    sizes: Several[dict[str, Number]] = []
    include: Several[str] = []
    exclude: Several[str] = []
    flags: Several[str] = []
    flag_sets: list[Several[str]] = []
    parameters: Annotated[dict[str, str], BeforeValidator(_scoped)] = {}
    targets: Several[Annotated[str, AfterValidator(_target)]] = []
    space: dict[str, Annotated[Several[Setting], Field(min_length=1)]] = {}
    budget: Budget = Budget()
    search: Search = Search()
    timing: Timing = Timing()
    tolerance: Tolerance | None = None

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if (self.input is None) == (self.recorded is None):
            raise ValueError("input: this key is required, unless `recorded` takes its place")
        return self
