"""Cuts loops into workgroups, and walks along them by vectors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tilefarm.codegen.expr import Expr
from tilefarm.codegen.llvm.builder import Builder
from tilefarm.codegen.llvm.values import Index, ceil_div, least
from tilefarm.codegen.native.body import Body, Lanes
from tilefarm.codegen.native.structure import divides

# The steps of each loop that one workgroup takes. The last loop changes fastest between groups.
Tiles = Mapping[Expr, int]


def untiled(loops: Iterable[Expr]) -> dict[Expr, int]:
    """Tiles of one step, so that each step of these loops has its own workgroups."""
    return dict.fromkeys(loops, 1)


def split(flat: Index, extents: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of `flat`."""
    coordinates: list[Index] = []
    for position in reversed(range(len(extents))):
        if all(extent == 1 for extent in extents[: position + 1]):
            coordinates.append(0)
        elif all(extent == 1 for extent in extents[:position]):
            coordinates.append(flat)
        else:
            coordinates.append(flat % extents[position])
            flat = flat // extents[position]
    return coordinates[::-1]


def tile_counts(body: Body, tiles: Tiles) -> Iterator[Index]:
    """How many tiles cover each loop."""
    return (ceil_div(body.extent(loop), tile) for loop, tile in tiles.items())


def origins(body: Body, tiles: Tiles, number: Index | None = None) -> dict[Expr, Index]:
    """Where the tile of this `number`, or else this workgroup's, starts in each loop."""
    counts = list(tile_counts(body, tiles))
    positions = split(body.b.group() if number is None else number, counts)
    return {loop: at * tile for (loop, tile), at in zip(tiles.items(), positions, strict=True)}


def grouped_origins(
    body: Body, tiles: Tiles, group: int, number: Index | None = None
) -> dict[Expr, Index]:
    """As `origins`, but the last two loops are covered in bands of `group` tiles, each down and
    then across. Workgroups that run at the same time then share more of both operands."""
    origin, (m, n) = origins(body, tiles, number), list(tiles)[-2:]
    if group == 1:
        return origin
    rows, columns = (ceil_div(body.extent(loop), tiles[loop]) for loop in (m, n))
    row, column = origin[m] // tiles[m], origin[n] // tiles[n]
    top = row // group * group
    within, height = (row - top) * columns + column, least(group, rows - top)
    return {**origin, m: (top + within % height) * tiles[m], n: within // height * tiles[n]}


def span(body: Body, loop: Expr, start: Index, tile: int) -> Index:
    """How many of the `tile` steps from `start`, a multiple of `tile`, are inside the loop."""
    extent = body.extent(loop)
    if isinstance(extent, int) and extent <= tile:
        return extent
    return tile if divides(tile, loop) else least(tile, extent - start)


def lanes_at(body: Body, loop: Expr, start: Index, width: int) -> Lanes:
    """The vector from `start`, which is inside the loop, cut short at the loop's end."""
    return Lanes(loop, width, None if divides(width, loop) else span(body, loop, start, width))


def walk(
    b: Builder, loop: Expr, length: Index, width: int, visit: Callable[[Index, Lanes], None]
) -> None:
    """One thread visits `length` steps of `loop`: whole vectors, then what is left over.

    The steps start at a multiple of `width`, and end at one or at the loop's end.
    """
    whole = length // width * width
    b.each(0, whole, width, lambda i: visit(i, Lanes(loop, width)))
    if not divides(width, loop):
        b.when(whole < length, lambda: visit(whole, Lanes(loop, width, length - whole)))
