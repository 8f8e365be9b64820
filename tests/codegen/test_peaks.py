"""The roofline's probes can reach the limits that they are named for."""

import math
import re

import pytest

from tilefarm.codegen import targets
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.native import peaks


@pytest.mark.parametrize(
    ("chip", "paired"),
    [("gfx942", "v_pk_fma_f32"), ("gfx1100", "v_dual_fmac_f32"), ("gfx1201", "v_dual_fmac_f32")],
)
def test_amds_multiply_adds_come_in_pairs_on_the_vector_unit(chip, paired):
    (probe,) = (p for p in peaks.probes(targets.gpu(f"hip:{chip}")) if p.limit == "vector")
    assert set(re.findall(r"\w+_fma\w*", probe.kernel.asm)) == {paired}


def test_streams_outlast_a_launch_and_move_what_they_claim():
    for probe in peaks.probes(targets.gpu("cuda:sm_90")):
        if probe.limit in ("copy", "cached", "fill"):
            geometry = probe.kernel.geometry
            threads = math.prod(geometry.grid(Launch())) * geometry.workgroup_size[0]
            vectors = len(re.findall(r"(?:ld|st)\.global\S*\.v4\.b32", probe.kernel.asm))
            assert probe.amount == threads * vectors * 16
            # Twice the MI300X's last cache; or, within a cache, tens of microseconds of work.
            assert probe.amount >= (256 if probe.limit == "cached" else 512) << 20
