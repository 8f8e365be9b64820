"""The GPU threads that share one reduction, and the ways in which they combine their parts."""

from functools import partial

from tilefarm.codegen.llvm.function import Values
from tilefarm.codegen.llvm.gpu import GpuBuilder
from tilefarm.codegen.llvm.values import (
    I1,
    I8,
    Index,
    Value,
    bytes_of,
    element_of,
    shaped,
    width_of,
)
from tilefarm.codegen.native import scalar
from tilefarm.codegen.targets import Target

_IN_REGISTERS = ("shuffle", "dpp")


def strategies(target: Target) -> tuple[str, ...]:
    """The ways in which a team can combine its parts on this target."""
    common = ("shuffle", "tree", "serial")
    return (*common, "dpp") if target.kind == "hip" else common


def shared_slots(strategy: str, threads: int, lanes: int, subgroups: int) -> int:
    """How many copies of a thread's partial results pass through shared memory."""
    if strategy in _IN_REGISTERS:
        return threads // lanes if subgroups > 1 else 0
    return threads if lanes * subgroups > 1 else 0


class Team:
    """`lanes` lanes in each of `subgroups` subgroups. A workgroup holds `teams` of them.

    Neighbouring lanes should read neighbouring bytes. So they are in one team if memory runs along
    the reduction (`adjacent`), and in neighbouring teams if it runs along the outputs.
    """

    def __init__(
        self, b: GpuBuilder, strategy: str, lanes: int, subgroups: int, adjacent: bool
    ) -> None:
        self.b, self.strategy, self.lanes, self.subgroups = b, strategy, lanes, subgroups
        self.size = lanes * subgroups
        self.teams = b.threads // self.size
        width = b.target.subgroup_size
        lane, subgroup = b.thread() % width, b.thread() // width
        side_by_side = width // lanes
        self.spacing = 1 if adjacent else side_by_side
        self.lane = lane // self.spacing % lanes
        self.subgroup = subgroup % subgroups
        self.member = self.subgroup * lanes + self.lane
        within = lane // lanes if adjacent else lane % side_by_side
        self.number = subgroup // subgroups * side_by_side + within

    def combine(self, op: str, parts: Values) -> Values:
        """Give every member the team's totals. All threads of the workgroup must get here."""
        if self.size == 1:
            return parts
        if self.strategy in _IN_REGISTERS:
            return self._shuffle(op, parts)
        board = _Board(self, parts, self.size)
        board.put(self.member, parts)
        self.b.barrier()
        if self.strategy == "tree":
            for half in (self.size >> level for level in range(1, self.size.bit_length())):
                self.b.when(self.member < half, partial(self._fold_in, op, board, half))
                self.b.barrier()
        else:
            self.b.when(self.member < 1, lambda: board.put(0, self._sum(op, board, parts)))
            self.b.barrier()
        return board.get(0)

    def _merge(self, op: str, left: Values, right: Values) -> Values:
        return [scalar.operate(self.b, op, x, y) for x, y in zip(left, right, strict=True)]

    def _shuffle(self, op: str, parts: Values) -> Values:
        """Combine by shuffles within each subgroup, then through shared memory between them."""
        b, dpp = self.b, self.strategy == "dpp"
        for level in range(self.lanes.bit_length() - 1):
            parts = self._merge(op, parts, [b.swap(p, self.spacing << level, dpp) for p in parts])
        if self.subgroups == 1:
            return parts
        board = _Board(self, parts, self.subgroups)
        b.when(self.lane < 1, partial(board.put, self.subgroup, parts))
        b.barrier()
        return self._sum(op, board, board.get(0))

    def _fold_in(self, op: str, board: "_Board", half: int) -> None:
        """One level of the tree: add the row that is `half` further on to this member's."""
        mine, theirs = board.get(self.member), board.get(self.member + half)
        board.put(self.member, self._merge(op, mine, theirs))

    def _sum(self, op: str, board: "_Board", first: Values) -> Values:
        """Add all but the first row of the board to `first`.

        This is a loop, unless the parts are few: LLVM would load every row at once, and spill.
        """

        def add(row: Index, totals: Values) -> Values:
            return self._merge(op, totals, board.get(row))

        unroll = max(1, 16 // (len(first) * width_of(first[0])))
        return self.b.fold(1, board.rows, 1, add, first, unroll)


class _Board:
    """Shared memory with room for `rows` sets of partial results per team."""

    def __init__(self, team: Team, like: Values, rows: int) -> None:
        self.b, self.team, self.rows, self.count = team.b, team, rows, len(like)
        self.kind = like[0].type
        # A vector of i1 would be packed into bits.
        boolean = element_of(self.kind) == I1
        self.stored = shaped(I8, width_of(like[0])) if boolean else self.kind
        self.align = min(16, bytes_of(self.stored))
        self.memory = self.b.scratch(bytes_of(self.stored) * self.count * rows * team.teams)

    def _place(self, part: int, row: Index) -> Value:
        team = self.team
        beside = team.number * self.rows + row
        slot = beside if team.spacing == 1 else row * team.teams + team.number
        return self.b.offset(self.memory, self.stored, slot + part * self.rows * team.teams)

    def put(self, row: Index, parts: Values) -> None:
        for i, part in enumerate(parts):
            self.b.store(self._place(i, row), self.b.code.zext(part, self.stored), self.align)

    def get(self, row: Index) -> Values:
        parts = (
            self.b.load(self._place(i, row), self.stored, self.align) for i in range(self.count)
        )
        return [self.b.code.trunc(part, self.kind) for part in parts]
