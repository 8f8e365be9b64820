import textwrap

import programs
import pytest
import support

from tilefarm.codegen import codec, native
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.iree import calls, entry, tools
from tilefarm.codegen.kernel import CompileError
from tilefarm.codegen.program import Program
from tilefarm.errors import InputError
from tilefarm.workers.checking import case

EXAMPLES = ("mlp", "linear", "nonzero", "flat_index", "row_softmax")


@pytest.mark.parametrize(
    ("name", "target"),
    programs.in_turn(EXAMPLES, ["cpu"]) + programs.in_turn(EXAMPLES, support.GPU_TARGETS),
)
def test_every_dispatch_of_the_examples_is_imported(name, target):
    program = support.extract(support.example(name), target)
    assert [site.reason for site in program.sites] == [""] * (3 if name == "mlp" else 1)
    assert codec.loads(Program, codec.dumps(program)) == program


def test_a_dynamic_size_reaches_the_launch_as_two_constants():
    (site,) = support.extract(support.example("linear")).sites
    launch = support.launch_of(site, 2**32 + 5)
    assert launch == Launch((5, 1), (2**32 + 5,))
    assert [launch.value(loop.extent) for loop in site.dispatch.loops] == [2**32 + 5, 3584]


def test_offsets_that_arrive_as_constants_are_followed():
    (site,) = support.extract(programs.chain("?", 64)).sites
    launches = [support.launch_of(site, 3, call=i) for i in range(len(site.calls))]
    starts = {max(r.start for r in case.regions(site.dispatch, each)) for each in launches}
    assert len(launches) == 4
    assert 3 * 64 * 2 in starts


@pytest.mark.parametrize(
    ("text", "cpu", "gpu"),
    [
        (programs.matmul(8, 16, 32), ["blocked"], ["staged", "reduce"]),
        (programs.matmul(8, 16, 32, b="nk"), ["blocked", "reduce"], ["staged", "reduce"]),
        (programs.softmax(8, 16), ["reduce"], ["reduce"]),
        (programs.transpose(8, 16), ["map"], ["transpose", "map"]),
    ],
    ids=["matmul", "transposed", "softmax", "transpose"],
)
def test_templates_follow_the_structure(text, cpu, gpu):
    dispatch = support.extract(text).sites[0].dispatch
    for name, wanted in (("cpu", cpu), ("cuda:sm_90", gpu)):
        assert [t.name for t in native.templates(dispatch, support.target(name))] == wanted


def test_what_cannot_be_expressed_has_a_reason():
    matmul, sort = support.extract(programs.with_a_sort(16)).sites
    assert matmul.dispatch is not None
    assert sort.dispatch is None or sort.dispatch.stores == ()
    assert "iree_linalg_ext.sort" in sort.reason


def test_a_dispatch_that_iree_cannot_configure_says_so_and_spares_the_others(monkeypatch):
    real = tools.iree_compile

    def failing_on_a_sort(source, flags, *name):
        if "--compile-to=executable-configurations" in flags and b"_ext.sort" in source:
            raise CompileError("error: no pipeline fits")
        return real(source, flags, *name)

    monkeypatch.setattr(tools, "iree_compile", failing_on_a_sort)
    matmul, sort = support.extract.__wrapped__(programs.with_a_sort(16)).sites
    assert matmul.choice and not matmul.reason
    assert sort.choice is None and sort.reason.endswith("IREE fails on it: error: no pipeline fits")


def test_bad_mlir_is_reported_with_its_file_and_line():
    with pytest.raises(InputError, match=r"^test\.mlir:2:\d+: error"):
        support.extract("func.func @f() {\n  nonsense\n}")


def test_a_function_must_be_chosen_among_several():
    one = programs.softmax(4, 8)
    source, target = (
        (one + programs.transpose(4, 8).replace("@main", "@other")).encode(),
        support.target("cpu"),
    )
    with pytest.raises(InputError, match="main, other"):
        calls.extract(source, "two.mlir", None, target, ())
    (site,) = calls.extract(source, "two.mlir", "other", target, ()).sites
    assert "transpose" in site.name


def test_the_entry_of_seed_000_is_printed_back_unchanged():
    text = support.seed(0)
    (found,) = entry.parse_entries(text)
    assert (
        textwrap.indent(str(found), "  ") == text[text.index("  iree_codegen.dispatch_config") : -2]
    )
    assert found.geometry.grid(Launch((), (100,))) == (4, 1, 1)


@pytest.mark.parametrize("name", ["a$b.c", 'quote " and \\ é'])
def test_our_entries_are_read_back(name):
    site = support.extract(programs.matmul("?", "?", "?"), "cuda:sm_90").sites[0]
    launch = support.launch_of(site, 1000)
    (config,) = support.configs(site.dispatch, "cuda:sm_90", launch, 1)
    geometry = native.write(site.dispatch, support.target("cuda:sm_90"), config).geometry
    (found,) = entry.parse_entries(str(entry.Entry(name, site.shell.workloads, geometry)))
    assert found.name == name
    assert found.geometry.workgroup_size == geometry.workgroup_size
    assert found.geometry.grid(launch) == geometry.grid(launch)
