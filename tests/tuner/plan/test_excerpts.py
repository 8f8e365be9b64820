"""Compilers' dumps load as they are. Each kind is tested on a real dump, and on one of our own."""

import re

import numpy as np
import own
import pytest
import support
from card import dumps
from own import array, scalar
from rigs import examples

from tilefarm.codegen.kernel import CompileError
from tilefarm.errors import InputError
from tilefarm.workers import emulator
from tilefarm.workers.emulator import user_kernel

OURS = support.ROOT / "tests" / "excerpts"
TARGETS = ["cpu", "cuda:sm_90", "hip:gfx942"]


def path_of(which):
    return support.seed_path(which) if isinstance(which, int) else OURS / f"{which}.txt"


def edited(tmp_path, which, old, new):
    text = path_of(which).read_text()
    assert old in text
    (tmp_path / "edited.txt").write_text(text.replace(old, new))
    return tmp_path / "edited.txt"


def arrays_after(kernel, case):
    emulation = emulator.Emulation(emulator.Emulator(kernel.llvm, 32), kernel, case)
    emulation.run(range(emulation.groups))
    return [case.array(emulation.memory, i) for i in range(len(case.arrays))]


@pytest.mark.parametrize(
    ("which", "threads", "function"), [(0, 32, lambda x: x != 0), ("negate", 64, np.negative)]
)
def test_irees_dump_runs_under_its_own_entry_and_no_other(tmp_path, which, threads, function):
    sweep = {"input": path_of(which), "sizes": {"D": 1000}}
    study = own.study(sweep)
    kernel, case = own.build(study), study.problem.case()
    assert f".maxntid {threads}" in kernel.asm and kernel.cubin
    assert kernel.geometry.grid(case.launch) == (-(-1000 // threads), 1, 1)
    x, y = arrays_after(kernel, case)
    assert x.any() and np.array_equal(y, function(x))

    refused = rf"\[16, 1, 1\] is refused: the body is written for \[?{threads}"
    with pytest.raises(InputError, match=refused):
        own.study(sweep | {"space": {"workgroup_size": [threads, 16]}})
    for old, new in ((f"[{threads}, 1, 1]", "[16, 1, 1]"), (f"{threads}, 1, 1", "16, 1, 1")):
        with pytest.raises(InputError, match=refused):
            own.study({"input": edited(tmp_path, which, old, new)})
    with pytest.raises(InputError, match=r"edited\.txt:\d+: .*arith\.mull"):
        own.study({"input": edited(tmp_path, which, "arith.muli", "arith.mull")})


def test_ptx_with_no_header():
    arguments = [array("y", "int32", 64, "out"), scalar("value", "int32", 5)]
    kernel = {"source": path_of("fill"), "arguments": arguments}
    kernel |= {"workgroup_size": 64, "workgroup_count": 1}
    found = own.planned({"kernel": kernel, "space": {"THREADS": [64, 32]}, "targets": "cuda:sm_80"})
    assert "added .version 8.0, .target sm_80, .address_size 64" in found.notes[-1]
    assert own.build(found.studies[0]).resources["registers"] > 0
    with pytest.raises(CompileError, match=r"allows only \[32\] threads"):
        own.build(found.studies[0], THREADS=32)


def test_the_real_ptx_as_a_kernel_and_as_a_baseline():
    words = [scalar(f"c{i}", "uint32", 0) for i in range(10)]
    kernel = {"source": path_of(1), "workgroup_count": 1}
    study = own.study({"kernel": kernel | {"arguments": [array("y", "int64", 8, "out"), *words]}})
    assert own.build(study).geometry.workgroup_size == (32, 1, 1)

    constants = [0, 0, "ROWS * 1000", 0, 1000, 0, -9, -1, 100, 0]
    baseline = kernel | {"constants": constants, "workgroup_count": "ceil(ROWS * 1000 / 32)"}
    study = own.study(
        examples.sweep("flat_index") | {"targets": "cuda:sm_90", "baseline": baseline}
    )
    built, known = (
        own.build(study),
        dumps.flat_index(support.seed(1), "sm_90", study.problem.launch),
    )
    assert study.generator({}) == "source" and study.prebuilt({}) is None
    assert (built.image, built.geometry, built.constants) == (
        known.image,
        known.geometry,
        known.constants,
    )


def test_an_ir_fragment_is_completed_and_the_repairs_are_reported(tmp_path):
    (tmp_path / "r.py").write_text("def f(x): return x[::-1]")
    arguments = [array("x", "float32", 96), array("y", "float32", 96, "out")]
    kernel = {"source": path_of("reverse"), "arguments": arguments, "workgroup_count": 1}
    kernel |= {"shared_bytes": "4 * N", "reference": f"{tmp_path}/r.py:f"}
    found = own.planned({"kernel": kernel, "space": {"N": [96, 95]}})
    assert [note.partition(": ")[2] for note in found.notes[1:]] == [
        "defined the missing attributes #3, #12",
        "declared @staging as dynamic shared memory",
    ]
    assert own.outcome(found.studies[0]).message == "emulated 1 of 1 workgroups"
    assert "outside shared memory" in own.outcome(found.studies[0], N=95).message
    with pytest.raises(CompileError, match="allows 96 threads along x, not 128"):
        own.build(own.study({"kernel": kernel | {"workgroup_size": 128}, "space": {"N": 96}}))


def test_the_real_ir_fragment_as_a_kernel_and_as_a_baseline(tmp_path, monkeypatch):
    """Its 3584 x 3584 weights are constant here, which spares generating them."""
    monkeypatch.setattr(user_kernel, "ACCESS_BUDGET", 1)
    (tmp_path / "r.py").write_text("def f(a, bias): return a.sum(dtype=float) / 64 + bias")
    arguments = [array("a", "half", 3584), array("b", "half", [3584, 3584], fill=1 / 64)]
    arguments += [array("bias", "half", 3584), array("c", "half", 3584, "out")]
    arguments += [scalar(f"c{i}", "uint32", int(i == 4)) for i in range(6)]
    launch = {"source": path_of(3), "workgroup_count": 3584, "shared_bytes": 112}
    study = own.study(
        {"kernel": launch | {"arguments": arguments, "reference": f"{tmp_path}/r.py:f"}}
    )
    assert own.outcome(study).message == "emulated 4 of 3584 workgroups"

    sweep = {"input": support.ROOT / "configs/linear.mlir", "sizes": {"D": 1}}
    sweep |= {"targets": "cuda:sm_90", "baseline": launch | {"constants": [0, 0, 0, 0, "D", 0]}}
    rival = own.build(own.study(sweep))
    assert (rival.image, rival.constants) == (own.build(study).image, (0, 0, 0, 0, 1, 0))


def test_a_baseline_in_c_is_held_against_the_dispatch(tmp_path):
    text = "void k(long *x, char *y, int n) { while (n--) y[n] = x[n] TEST 0; }"
    (tmp_path / "k.c").write_text(text)
    sweep = {"input": support.ROOT / "configs/nonzero.mlir", "sizes": {"D": 99}, "targets": "cpu"}
    baseline = {"source": tmp_path / "k.c", "name": "k", "constants": ["D"]}
    studies = [
        own.study(sweep | {"baseline": baseline | {"options": f"-DTEST={t}"}}) for t in ("!=", ">")
    ]
    assert [own.outcome(study).status for study in studies] == ["ok", "wrong_result"]
    assert studies[0].key != studies[1].key


@pytest.mark.parametrize(("which", "length"), [(2, 11), ("preloaded", 5)])
def test_preloading_is_a_parameter_of_an_amd_kernel(which, length):
    found = own.planned({"kernel": {"source": path_of(which)}, "targets": "hip:gfx942"})
    assert any("dropped 1 debug record" in note for note in found.notes)
    (study,) = found.studies
    assert study.space.values() == {"preload": [True, False]}
    on, off = (own.build(study, preload=value).resources for value in (True, False))
    assert (on["preload_length"], off["preload_length"]) == (length, 0) and on["registers"] > 0


def test_preloading_can_be_added_to_a_kernel_that_has_none(tmp_path):
    (tmp_path / "r.py").write_text("def f(a, b): return {'y': [a + b] * 64}")
    arguments = [
        array("y", "int64", 64, "out"),
        scalar("a", "int64", 2**40),
        scalar("b", "int32", -1),
    ]
    kernel = {"source": edited(tmp_path, "preloaded", " inreg", ""), "arguments": arguments}
    kernel |= {"workgroup_size": 64, "workgroup_count": 1, "reference": f"{tmp_path}/r.py:f"}
    study = own.study({"kernel": kernel, "space": {"preload": [True]}})
    assert own.build(study).resources["preload_length"] == 5
    assert own.outcome(study).message == "emulated 1 of 1 workgroups"


def graph_studies(source, **kernel):
    sweep = {"kernel": {"source": source, **kernel}, "sizes": {"threads": 300}, "targets": TARGETS}
    return own.planned(sweep).studies


def assert_right_everywhere(studies):
    said = [own.outcome(study, workgroup_size=128) for study in studies]
    assert [each.status for each in said] == ["ok", "untimed", "untimed"]
    assert {each.message for each in said[1:]} == {"emulated 3 of 3 workgroups"}


def test_the_real_graph_clears_the_guarded_elements_with_every_atomic_intact():
    studies = graph_studies(path_of(4))
    assert_right_everywhere(studies)
    case = studies[0].problem.case()
    memory, _, _, index, guard = (case.array(case.images, i) for i in range(5))
    wanted = memory.copy()
    wanted[index[guard]] = 0
    assert guard.any() and not guard.all() and np.array_equal(case.expected[0].value, wanted)

    ordered = re.findall(
        r"(?:fence|ld|st|atom)\.(?:sc|relaxed|acq\w+|release)\.\w+", own.build(studies[1]).asm
    )
    assert ordered == [
        *("fence.sc.cta", "ld.acquire.cta", "ld.relaxed.cta", "atom.relaxed.sys"),
        *("st.relaxed.cta", "fence.sc.sys", "st.release.sys", "atom.acq_rel.cta"),
    ]
    amd = re.findall(r"(syncscope\S+ )?(seq_cst|monotonic|acq_rel),", own.build(studies[2]).llvm)
    assert [order for _, order in amd] == ["seq_cst", *["monotonic"] * 3, "seq_cst", "acq_rel"]
    assert [not scope for scope, _ in amd] == [False, False, True, False, True, False]


def test_a_graph_with_forward_references_colliding_atomics_and_a_result():
    arguments = [array("counts", "int32", 8, "inout", fill=0), array("key", "int32", "threads")]
    arguments += [array("weight", "int32", "threads"), array("result", "int32", "threads", "out")]
    studies = graph_studies(path_of("histogram"), arguments=arguments)
    assert_right_everywhere(studies)
    case = studies[0].problem.case()
    key, weight = (case.array(case.images, i) for i in (1, 2))
    assert np.array_equal(case.expected[0].value, np.bincount(key % 8, weight * (weight > 49)))
    assert np.array_equal(case.expected[1].value, np.where(weight > 49, key % 8, weight))
    assert not any(part.index.size for part in case.expected)
    assert "atom.release.cta.global.add" in own.build(studies[1]).asm

    arguments[0]["shape"] = 7
    with pytest.raises(InputError, match=r"histogram\.txt:6: .* atomic_rmw is outside its array"):
        graph_studies(path_of("histogram"), arguments=arguments)[0].problem.case()


@pytest.mark.parametrize("op", ["subi", "muli", "divsi", "remsi", "divui", "xori", "shrsi"])
def test_a_graphs_arithmetic_is_the_same_lowered_and_interpreted(tmp_path, op):
    text = path_of("histogram").read_text().replace('andi"(%key', f'{op}"(%key')
    (tmp_path / "g.txt").write_text(text.replace('index_cast"(%low', 'index_cast"(%mask'))
    arguments = [array("counts", "int32", 8, "inout"), array("key", "int32", "threads", low=-50)]
    arguments += [scalar("weight", "int32", 50), array("result", "int32", "threads", "out")]
    assert own.outcome(graph_studies(tmp_path / "g.txt", arguments=arguments)[0]).status == "ok"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dataflow.sync", "dataflow.carry", ":14: the op dataflow.carry is not supported"),
        ('andi"(%key', 'andi"(%result', r"a cycle: .*%result \(mux\)"),
        ("%key, %mask", "%key, %masks", ":10: %masks is not defined"),
        ("(%over, %weight)", "(%over, %bin)", ":13: %bin has the type i64, not i32"),
        ("kind = add", "kind = mul", ":6: the atomic mul of i32 is not supported"),
        ("ordering = release", "ordering = loose", ":6: .*cannot have the ordering loose"),
    ],
)
def test_a_graph_that_cannot_be_lowered_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        graph_studies(edited(tmp_path, "histogram", old, new))
