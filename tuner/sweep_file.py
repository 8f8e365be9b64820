"""Reads a sweep from YAML or from a dict, and points each error at its line."""

import contextlib
import difflib
import importlib.resources
import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import yaml as libyaml
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tilefarm.errors import InputError
from tilefarm.tuner.sweep import Section, Sweep

MAX_BYTES = 64 << 10
MAX_VALUES = 20_000  # with every alias expanded
MAX_DEPTH = 16

_HINTS = {
    "\N{NO-BREAK SPACE}": "; the file has a no-break space",
    "```": "; take out the ``` lines",
    "\n\t": "; indent with spaces, not tabs",
    "[${": "; inside [...], put ${...} in quotes",
}

Place = tuple[str | int, ...]


@dataclass(frozen=True)
class SweepFile:
    sweep: Sweep
    path: Path | None = None
    lines: dict[Place, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        sweep = self.sweep
        subject = sweep.kernel.source if sweep.kernel else sweep.input or sweep.recorded
        return sweep.name or (self.path or Path(str(subject))).stem

    def error(self, place: Place, message: str) -> InputError:
        return InputError(_located(self.path, self.lines, place, message))

    @contextlib.contextmanager
    def blamed(self, place: Place) -> Iterator[None]:
        """Puts the line of `place` before an InputError's message."""
        try:
            yield
        except InputError as error:
            raise self.error(place, str(error)) from None

    def resolve(self, name: str) -> Path:
        """A file that the sweep names, relative to the sweep."""
        return (self.path.parent if self.path else Path()) / Path(name).expanduser()

    def read(self, name: str, place: Place) -> bytes:
        try:
            return self.resolve(name).read_bytes()
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise self.error(place, f"cannot read {self.resolve(name)}: {why}") from None


def suggest(word: object, known: Iterable[str]) -> str:
    options = {option.lower(): option for option in known}
    if near := difflib.get_close_matches(str(word).lower(), options, n=1, cutoff=0.5):
        return f"Did you mean {options[near[0]]!r}?"
    return f"The choices are: {', '.join(options.values()) or 'none'}."


def example(name: str) -> Path:
    folder = Path(str(importlib.resources.files("tilefarm.configs")))
    known = sorted(path.stem for path in folder.glob("*.yaml"))
    if name not in known:
        raise InputError(f"there is no example {name!r}. {suggest(name, known)}")
    return folder / f"{name}.yaml"


def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> SweepFile:
    path, lines = None, dict[Place, int]()
    if isinstance(source, Mapping):
        data: object = _plain(source)
    else:
        path = Path(source)
        data = _parse(path, lines)
    if not isinstance(data, dict):
        raise InputError(f"{path}:1: a sweep is a mapping, with at least the line `input: FILE`")
    try:
        # A key with nothing after it is left out.
        given = {key: value for key, value in data.items() if value is not None}
        return SweepFile(Sweep.model_validate(given), path, lines)
    except pydantic.ValidationError as failure:
        errors = sorted(failure.errors(), key=lambda error: error["type"] == "missing")
        said = (_located(path, lines, *_explain(error)) for error in errors[:10])
        raise InputError("\n".join(said)) from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse(path: Path, lines: dict[Place, int]) -> object:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise InputError(f"{path}: a sweep file may have at most {MAX_BYTES >> 10} KiB")
        _check_limits(path, text)
        yaml = YAML(typ="safe", pure=True)
        _index(path, root := yaml.compose(text), (), lines)
        return root and yaml.constructor.construct_document(root)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path}: nested more than {MAX_DEPTH} deep") from None
    except (YAMLError, ValueError, TypeError) as error:
        if mark := getattr(error, "problem_mark", None):
            hint = "".join(said for marks, said in _HINTS.items() if marks.encode() in text)
            problem = getattr(error, "problem", "")
            raise InputError(f"{path}:{mark.line + 1}: {problem}{hint}") from None
        cause = str(error).splitlines()[0]
        raise InputError(f"{path}: not YAML in UTF-8 or UTF-16: {cause}") from None


def _past_limits(path: Path, line: int) -> InputError:
    return InputError(f"{path}:{line}: over {MAX_VALUES} values, or over {MAX_DEPTH} deep")


def _check_limits(path: Path, text: bytes) -> None:
    """ruamel takes seconds over a file past the limits. libyaml, of YAML 1.1, does not."""
    values, anchored = 0.0, dict[str | None, float]()
    opened: list[tuple[Any, float]] = []  # the start of each collection, and the values before it
    try:
        for event in libyaml.parse(text, libyaml.CSafeLoader):
            if isinstance(event, libyaml.NodeEvent):  # In a mapping, every other node is a key.
                keyed = opened and isinstance(opened[-1][0], libyaml.MappingStartEvent)
                values += 0.5 if keyed else 1
            if isinstance(event, libyaml.AliasEvent):
                values += anchored.get(event.anchor, 0)
            elif isinstance(event, libyaml.CollectionStartEvent):
                opened.append((event, values))
            elif isinstance(event, libyaml.CollectionEndEvent):
                start, before = opened.pop()
                anchored[start.anchor] = values - before
            if event.start_mark and (values > MAX_VALUES or len(opened) > MAX_DEPTH + 1):
                raise _past_limits(path, event.start_mark.line + 1)
    except libyaml.YAMLError as error:  # Any other mistake is for ruamel to report.
        if "nesting depth" in str(error):
            raise RecursionError from None


def _index(path: Path, node: Node | None, place: Place, lines: dict[Place, int]) -> None:
    """Note the line of every value, and hold the file to its limits."""
    if node is None:
        return
    line = lines.setdefault(place, node.start_mark.line + 1)
    if len(place) > MAX_DEPTH or len(lines) > MAX_VALUES:
        raise _past_limits(path, line)
    if isinstance(node, MappingNode):
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise InputError(f"{path}:{key.start_mark.line + 1}: a key must be a plain word")
            lines[*place, key.value] = key.start_mark.line + 1
            _index(path, value, (*place, key.value), lines)
    elif isinstance(node, SequenceNode):
        for position, item in enumerate(node.value):
            _index(path, item, (*place, str(position)), lines)
        if place[:1] == ("space",):
            _check_thousands(path, node)
    elif (
        isinstance(node, ScalarNode) and node.style is None and (hint := _doubt(node.value, place))
    ):
        raise InputError(f"{path}:{line}: {node.value} is ambiguous: {hint}")


def _doubt(text: str, place: Place) -> str:
    """Why an unquoted value may not mean to YAML what it meant to its writer."""
    counts = place[:1] in (("kernel",), ("space",), ("sizes",)) and place[-1] != "weight"
    if re.fullmatch(r"0\d+", text):
        return "write numbers with no leading zero and no comma between thousands"
    if counts and re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        return f"write {text.replace('.', '')} or {text[:-2]}"
    if place[:1] == ("space",) and text.lower() in ("yes", "no", "on", "off"):
        return "write true or false, or put the word in quotes"
    return ""


def _check_thousands(path: Path, node: SequenceNode) -> None:
    """In [512, 1.024], the point is likelier to stand between thousands."""
    plain = [item.value for item in node.value if isinstance(item, ScalarNode) and not item.style]
    dotted = [text for text in plain if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text)]
    if dotted and any(text.isdecimal() and len(text) > 1 for text in plain):
        hint = f"write {dotted[0].replace('.', '')} or {dotted[0]}0"
        raise InputError(f"{path}:{node.start_mark.line + 1}: {dotted[0]} is ambiguous: {hint}")


def _located(path: Path | None, lines: dict[Place, int], place: Place, message: str) -> str:
    words = tuple(str(step) for step in place if step != "[key]")
    line = next((lines[words[:n]] for n in range(len(words), -1, -1) if words[:n] in lines), 1)
    where = f"{path}:{line}" if path else "sweep"
    return f"{where}: {'.'.join(words)}: {message}" if words else f"{where}: {message}"


def _explain(error: Any) -> tuple[Place, str]:
    place = error["loc"]
    if error["type"] == "invalid_key" or (place[-1:] == ("[key]",) and type(error["input"]) is int):
        return place, "a number stands where a key should: is there a comma inside a number?"
    if error["type"] == "extra_forbidden":
        return place, f"unknown key. {suggest(place[-1], _section(place[:-1]).model_fields)}"
    if error["type"] == "missing":
        return place, "this key is required"
    if error["type"] == "value_error":
        said = str(error["ctx"]["error"])
        key, _, rest = said.partition(": ")
        return ((key,), rest) if not place and rest else (place, said)
    mapping = error["type"] in ("model_type", "dict_type")
    wanted = "should be a mapping" if mapping else error["msg"].removeprefix("Input ")
    return place, f"{wanted}, not {error['input']!r:.40}"


def _section(place: Place) -> type[Section]:
    """The section at `place`, passing over positions in lists and keys of the user's choice."""
    section: type[Section] = Sweep
    steps = list(place)
    while steps:
        kind, inside = section.model_fields[str(steps.pop(0))].annotation, False
        while not (isinstance(kind, type) and issubclass(kind, Section)):
            origin, args = typing.get_origin(kind), typing.get_args(kind)
            kind, inside = args[origin is dict], inside or origin in (dict, list)
        section, steps = kind, steps[inside:]
    return section
