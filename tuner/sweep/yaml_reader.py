"""A sweep file's YAML as plain data, within its limits, with the line of each value."""

import re
from pathlib import Path
from typing import Any

import yaml as libyaml
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tilefarm.errors import InputError, unreadable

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


def parse(path: Path, lines: dict[Place, int]) -> object:
    """Read a YAML file as plain data, and fill `lines` with the line of each value."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise InputError(f"{path}: a sweep file may have at most {MAX_BYTES >> 10} KiB")
        _check_limits(path, text)
        yaml = YAML(typ="safe", pure=True)
        _index(path, root := yaml.compose(text), (), lines)
        return yaml.constructor.construct_document(root) if root else None
    except OSError as error:
        raise unreadable(path, error) from None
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
    """Refuse a file that has too many values, or is nested too deep.

    ruamel takes seconds over a file past the limits. libyaml, of YAML 1.1, does not.
    """
    values, anchored = 0.0, dict[str | None, float]()
    opened: list[tuple[Any, float]] = []  # the start of each collection, and the values before it
    try:
        for event in libyaml.parse(text, libyaml.CSafeLoader):
            if isinstance(event, libyaml.NodeEvent):  # In a mapping, every other node is a key.
                keyed = bool(opened) and isinstance(opened[-1][0], libyaml.MappingStartEvent)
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
    """Refuse a list such as [512, 1.024], where the point is likelier between thousands."""
    plain = [item.value for item in node.value if isinstance(item, ScalarNode) and not item.style]
    dotted = [text for text in plain if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text)]
    if dotted and any(text.isdecimal() and len(text) > 1 for text in plain):
        hint = f"write {dotted[0].replace('.', '')} or {dotted[0]}0"
        raise InputError(f"{path}:{node.start_mark.line + 1}: {dotted[0]} is ambiguous: {hint}")
