"""The recorded spaces that come with tilefarm: trials that were measured on real cards.

Each is a T4 file whose metadata names the card, its driver and the outline of the dispatch. They
order a search, and are never stored as trials. This module needs no Optuna, pydantic or IREE.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tilefarm.codegen import outline
from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Config, key_of
from tilefarm.codegen.outline import Outline
from tilefarm.codegen.space import Space
from tilefarm.codegen.targets import Target
from tilefarm.errors import InputError
from tilefarm.results import recorded
from tilefarm.results.recorded import Row

FOLDER = Path(__file__).resolve().parents[2] / "configs" / "history"
FARTHEST = 6.0  # A space that is less like a study than this is not used.
OTHER_CARD = 1.0  # the distance of another card that has the same chip
NEAREST = 3  # spaces for one study
LEADS = (2, 1, 1)  # How many of each one's best configs are tried first.
_T4_WORDS = {"ok": "correct", "invalid": "constraints", "compile_error": "compile"}
_T4_WORDS |= {"wrong_result": "correctness", "crashed": "runtime", "timeout": "timeout"}


@dataclass(frozen=True)
class Measured:
    """The trials of one dispatch on a real card, from a file that comes with tilefarm."""

    target: str
    card: str
    driver: str
    outline: Outline
    rows: Sequence[Row]


def write(
    dispatch: Dispatch,
    launch: Launch,
    target: Target,
    card: str,
    driver: str,
    trials: Iterable[tuple[Config, str, float | None]],
    folder: Path | None = None,
) -> Path:
    """Record each trial's config, status and microseconds. IREE's own kernel is left out.

    The file replaces any earlier one for this card and outline.
    """
    shape, lines = outline.of(dispatch, launch), []
    for config, status, time_us in trials:
        if status not in _T4_WORDS or (status == "ok" and not time_us):
            raise InputError(
                f"{config} was not measured: its status is {status}, its time {time_us}"
            )
        times = [{"name": "time", "value": round(time_us, 3)}] if time_us and status == "ok" else []
        result = {"configuration": config, "invalidity": _T4_WORDS[status], "measurements": times}
        lines += [json.dumps(result)] if config else []
    if not lines:
        raise InputError(f"there are no trials of {dispatch.name} to record")
    sizes = f"{shape.batch}x{shape.rows}x{shape.columns}x{shape.depth}"
    kernel = "-".join(filter(None, [shape.kind, f"{8 * shape.element_bytes}", shape.layout, sizes]))
    about = {"target": target.name, "card": card, "driver": driver, "outline": asdict(shape)}
    metadata = json.dumps({"kernel": kernel, **about, "timeunit": "microseconds"})
    path = (folder or FOLDER) / f"{kernel}_{re.sub(r'[^0-9A-Za-z]+', '-', card)}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    results = ",\n".join(lines)
    path.write_text(
        f'{{"schema_version": "1.0.0", "metadata": {metadata}, "results": [\n{results}\n]}}\n'
    )
    return path


@functools.cache
def read(folder: Path) -> list[Measured]:
    """Every recorded space in a folder."""
    found = []
    for path in sorted(folder.glob("*.json")):
        space = recorded.read(path)
        about = space.metadata
        shape = Outline(**about["outline"])
        found.append(Measured(about["target"], space.card, about["driver"], shape, space.rows))
    return found


def nearest(dispatch: Dispatch, space: Space, target: Target, card: str) -> list[Measured]:
    """The spaces of this chip that are most like the dispatch, with the rows that `space` knows."""
    candidates = [each for each in read(FOLDER) if each.target == target.name]
    if not candidates or not dispatch.stores:
        return []
    ours = outline.of(dispatch, space.launch)

    def distance(theirs: Measured) -> float:
        return ours.distance(theirs.outline) + (0 if theirs.card == card else OTHER_CARD)

    close = sorted((each for each in candidates if distance(each) <= FARTHEST), key=distance)
    known = (replace(each, rows=list(_known(each.rows, space.choices))) for each in close)
    return [each for each in known if any(row.time_us for row in each.rows)][:NEAREST]


def _known(rows: Iterable[Row], choices: Mapping[str, Mapping[str, Any]]) -> Iterator[Row]:
    """The rows whose template and parameters this space has.

    A parameter that is newer than a row takes its first value.
    """
    for row in rows:
        own = choices.get(row.config.get("template", ""))
        if own is not None and set(row.config) <= {"template", *own}:
            usual = {name: values[0] for name, values in own.items()}
            yield row._replace(config={"template": ""} | usual | row.config)


def leads(found: Sequence[Measured], space: Space) -> list[Config]:
    """The configs to try first: the fastest of each space, of those that suit this dispatch."""
    chosen: dict[str, Config] = {}
    for each, count in zip(found, LEADS, strict=False):
        timed = sorted((row for row in each.rows if row.time_us), key=lambda r: r.time_us or 0)
        suited = (r.config for r in timed if r.config in space and space.promising(r.config))
        chosen |= {key_of(config): config for config in itertools.islice(suited, count)}
    return list(chosen.values())
