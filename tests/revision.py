"""Holds the kernels' revision to what the templates write. After a change to a template, run

    python tests/revision.py

It raises the revision if a recorded kernel now comes out otherwise, and records them all anew.
"""

import hashlib
import itertools
import json
import random
import re
from pathlib import Path

from tilefarm.codegen import codec, native, revision, targets, triton
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.native import specimens
from tilefarm.codegen.space import Space
from tilefarm.codegen.targets import Target

RECORD = Path(__file__).parent / "stored" / "revision.jsonl"
DISPATCHES = {dispatch.name: dispatch for dispatch in specimens.dispatches()}
# The CPUs are described in full, so that the host's does not matter.
TARGETS = {
    "avx512": Target("cpu", "znver4", "x86_64-unknown-unknown-eabi-elf", "+avx,+avx512f,+fma", 8),
    "neon": Target("cpu", "neoverse-n1", "aarch64-unknown-unknown-eabi-elf", "+neon", 8),
    **{name: targets.gpu(name) for name in ("cuda:sm_90", "hip:gfx942", "hip:gfx1100")},
}
RANDOM_CONFIGS = 2  # of each template, beside its first guess


def templates(dispatch, target):
    pair = DISPATCHES[dispatch], TARGETS[target]
    return {each.name: each for each in [*native.templates(*pair), *triton.templates(*pair)]}


def digest(dispatch, target, config):
    """A hash of the launch and of the text that a template writes, before any compiler sees it."""
    template = templates(dispatch, target).get(config["template"])
    if template is None or not template.fits(config):
        return None
    settings = template.read(config)
    if isinstance(template, triton.TritonTemplate):
        text = template.source(settings)
    else:
        text = native.write(DISPATCHES[dispatch], TARGETS[target], config).module
    launch = codec.dumps(template.geometry(settings))
    return hashlib.sha256(f"{launch}\n{text}".encode()).hexdigest()[:16]


def recorded():
    """The recorded revision, and each kernel as its dispatch, target, config and digest."""
    number, *kernels = map(json.loads, RECORD.read_text().splitlines())
    return number, kernels


def changed(kernels):
    """The names of the templates that no longer write what was recorded."""
    return sorted({kernel[2]["template"] for *kernel, then in kernels if digest(*kernel) != then})


def current():
    for dispatch, target in itertools.product(DISPATCHES, TARGETS):
        for template in templates(dispatch, target).values():
            space = Space([template], Launch())
            drawn = itertools.islice(space.shuffled(random.Random(0)), RANDOM_CONFIGS)
            for config in [*space.starts()[:1], *drawn]:
                yield [dispatch, target, config, digest(dispatch, target, config)]


def main():
    number, kernels = recorded()
    try:
        differing = changed(kernels)
    except TypeError as error:  # A template has gained or lost a parameter.
        differing = [str(error)]
    number = max(revision.REVISION, number + 1 if differing else number)
    source = Path(revision.__file__)
    source.write_text(re.sub(r"(?m)^REVISION = \d+", f"REVISION = {number}", source.read_text()))
    RECORD.write_text("".join(f"{json.dumps(line)}\n" for line in [number, *current()]))
    print(f"revision {number}; changed: {', '.join(differing) or 'nothing'}")


if __name__ == "__main__":
    main()
