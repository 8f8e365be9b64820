"""Where the search of the `matrix` template begins, by the chip and by the product's size."""

from collections.abc import Iterator
from typing import NamedTuple

from tilefarm.codegen.llvm.matrix import TILE
from tilefarm.codegen.native.template import powers
from tilefarm.codegen.space import Guess
from tilefarm.codegen.targets import Target

FILLING_TILES = 96  # With fewer, much of a large card stays idle.


class Form(NamedTuple):
    """The shape of a guess, whatever the chip.

    It counts the subgroups down, across and along k; each one's tiles down and across; the block's
    depth; and the stages, where copies bypass the registers.
    """

    down: int
    across: int
    slices: int
    tall: int
    wide: int
    block: int
    stages: int

    def tiles(self, m: int, n: int) -> int:
        """How many workgroups cover an output of `m` by `n`."""
        return -(-m // (self.down * self.tall * TILE)) * -(-n // (self.across * self.wide * TILE))


def guesses(target: Target, batch: int, m: int, n: int, k: int) -> Iterator[Iterator[Guess]]:
    """For each guess, its variants from the best on. Not all operands allow the first."""
    for form in _forms(target, batch, m, n, k):
        # A block is too deep for a short k, or for operands that are copied in small pieces.
        depths = reversed(powers(TILE * form.slices, form.block))
        shallower = [form._replace(block=depth) for depth in depths]
        yield (variant for each in shallower for variant in _variants(target, each, m))


def _forms(target: Target, batch: int, m: int, n: int, k: int) -> list[Form]:
    """The shapes that are worth trying at this size, the most likely first."""
    smallest = Form(1, 2, 1, 1, 1, 16, 2)
    if m <= 2 * TILE:
        # Narrow tiles fill the card. Deep blocks keep enough loads under way, and are split
        # so that each workgroup has enough subgroups to issue them.
        tall = 1 if m <= TILE else 2
        block = 256 if target.kind == "cuda" else 512 // tall
        narrow = [Form(1, 1, 4, tall, 2, block, 4), Form(1, 1, 4, tall, 1, block, 4)]
        others = [Form(1, 1, 8, tall, 2, 256, 6), Form(1, 2, 2, tall, 2, 128, 4)]
        ordered = narrow if target.kind == "cuda" else narrow[::-1]
        return [*ordered, *others, Form(1, 4, 1, 1, 1, 64, 2), smallest]
    if target.kind == "cuda":
        large = [Form(2, 2, 1, 4, 4, 32, 4), Form(2, 4, 1, 4, 4, 64, 3)]
    elif target.subgroup_size == 64:
        large = [Form(2, 2, 1, 4, 4, 64, 2), Form(2, 4, 1, 4, 4, 64, 3)]
    else:
        large = [Form(2, 2, 1, 2, 4, 32, 2), Form(2, 4, 1, 2, 4, 64, 2)]
    small = [Form(2, 2, 1, 2, 2, 32, 3)]
    if k >= 32 * TILE:
        small = [Form(2, 2, 2, 2, 2, 64, 4), Form(1, 1, 4, 2, 2, 128, 4), *small]
    # The largest tiles that fill the card come first.
    forms = sorted(large + small, key=lambda form: -min(FILLING_TILES, batch * form.tiles(m, n)))
    return [*forms, smallest]


def _variants(target: Target, form: Form, m: int) -> Iterator[Guess]:
    """One shape as configs, from the deepest pipeline of copies to the plainest."""
    threads = form.down * form.across * form.slices * target.subgroup_size
    usual = {"workgroup_size": threads, "subgroups_n": form.across, "split_k": form.slices}
    usual |= {"register_m": form.tall, "register_n": form.wide, "block_k": form.block}
    usual |= {"group_m": 8 if m >= 2048 else 1, "dies": target.dies}
    usual |= {"step_k": 2 * TILE if form.block >= 2 * TILE * form.slices else TILE}
    # AMD's lanes hold runs of sums that are long enough to store as they are.
    shared = form.slices > 1 or target.subgroup_size == 32
    guess = {**usual, "epilogue": "shared" if shared else "registers"}
    for stages in (n for n in (6, 4, 3, 2) if n <= form.stages):
        if target.has_async_copy or target.has_direct_loads:
            yield guess | {"stages": stages, "direct_loads": True}
    yield guess | {"stages": 2, "turn": True}
    yield guess | {"stages": 2}
