"""The recorded spaces that come with tilefarm, as a sweep's default history."""

import subprocess
import sys

import programs
import pytest
import support

import tilefarm
from tilefarm.codegen import native, outline
from tilefarm.errors import InputError
from tilefarm.tuner.search import history, measured
from tilefarm.tuner.sweep import loader

GPU = "cuda:sm_90"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(measured, "FOLDER", tmp_path / "history")
    return tmp_path / "history"


def study(text, size, target=GPU):
    site = support.extract(text, target).sites[0]
    launch = support.launch_of(site, size)
    return site.dispatch, native.space(site.dispatch, support.target(target), launch)


def record(text, size, card, seed, target=GPU, more=()):
    """Random configs with made-up times, of which the first is the least."""
    dispatch, space = study(text, size, target)
    configs = support.configs(dispatch, target, space.launch, 6, seed)
    trials = [({}, "ok", 0.5), *more, *((c, "ok", 10.0 + i) for i, c in enumerate(configs[:-1]))]
    trials.append((configs[-1], "crashed", None))
    path = measured.write(dispatch, space.launch, support.target(target), card, "CUDA 13.0", trials)
    return configs, path


def test_a_study_takes_the_spaces_most_like_it(folder):
    matmul = programs.matmul("?", 512, 512, "f16")
    few, _ = record(matmul, 16, "H100", 0)
    record(matmul, 4096, "H100", 1)
    record(matmul, 4096, "H200", 2)
    record(matmul, 4096, "MI300X", 3, "hip:gfx942")
    record(programs.softmax("?", 512), 4096, "H100", 4)

    def nearest(size, card):
        dispatch, space = study(programs.matmul("?", 1024, 256, "f16"), size)
        found = measured.nearest(dispatch, space, support.target(GPU), card)
        return [(each.card, each.outline.rows) for each in found], measured.leads(found, space)

    assert nearest(2048, "H100")[0] == [("H100", 4096), ("H200", 4096), ("H100", 16)]
    assert nearest(2048, "H200")[0][0] == ("H200", 4096)
    found, leads = nearest(16, "H100")
    assert (found[0], leads[0]) == (("H100", 16), few[0])


def test_a_file_is_a_recorded_space_that_can_be_replayed(folder, tmp_path):
    configs, path = record(programs.matmul("?", 512, 512, "f16"), 16, "NVIDIA H100 80GB HBM3", 0)
    sweep = {"recorded": path, "budget": {"trials": 9}}
    with pytest.raises(InputError, match="choose one with `space"):
        tilefarm.run(sweep, tmp_path / "all")
    run = tilefarm.run(sweep | {"space": {"template": configs[0]["template"]}}, tmp_path / "one")
    (row,) = run.best().itertuples()
    assert (row.card, row.time_us, row.replayed) == ("NVIDIA H100 80GB HBM3", 10, True)


def test_a_sweep_starts_with_the_best_known_configs_and_times_them_itself(
    folder, tune, no_roofline
):
    from tilefarm.workers.devices import cpu

    _, space = study(programs.softmax("?", 64), 8, "cpu")
    gone = [({"template": "gone", "width": 4}, "ok", 1)]
    configs, _ = record(programs.softmax("?", 64), 8, cpu.probe()[0].card, 5, "cpu", gone)
    assert configs[0] != space.starts()[0]
    sweep = {"sizes": [{"D": 16}], "budget": {"trials": 2}}
    run = tune(programs.softmax("?", 128), **sweep)
    assert run.config(2) == configs[0]
    assert (len(run.trials()), run.trials().replayed.any()) == (2, False)
    assert len(run.samples(2)) > 1


def test_only_an_empty_history_turns_them_off(tmp_path):
    earlier = support.stored_run(tmp_path / "run")
    given = [{}, {"history": earlier}, {"history": []}]
    files = (loader.load({"input": "x.mlir", **each}) for each in given)
    assert [history.History(file).is_off for file in files] == [False, False, True]


def test_rows_with_other_parameters_are_passed_over_or_completed():
    choices = {"map": {"width": (1, 4), "new": (0, 1)}}
    configs = [{"template": "map", "width": 4}, {"template": "map", "old": 1}, {"template": "x"}]
    rows = measured._known([measured.Row(config, "ok", 1.0) for config in configs], choices)
    assert [row.config for row in rows] == [{"template": "map", "width": 4, "new": 0}]


def test_outlines_tell_kinds_and_layouts_apart():
    def of(text):
        dispatch, space = study(text, 8)
        return outline.of(dispatch, space.launch)

    assert of(programs.matmul(8, 16, 32, b="nk")) == outline.Outline(
        "contraction", 4, "kk", 1, 8, 16, 32
    )
    assert of(programs.softmax(8, 16)) == outline.Outline("reduction", 4, "k", 1, 8, 1, 16)
    assert of(programs.transpose(8, 16)).kind == "transpose"


def test_the_installed_spaces_are_read_without_the_tuners_libraries():
    code = """import sys
from tilefarm.tuner.search import measured
assert measured.FOLDER.is_dir()
assert all(each.card and each.driver and each.rows for each in measured.read(measured.FOLDER))
assert not {"optuna", "pydantic", "ray", "iree", "pandas"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
