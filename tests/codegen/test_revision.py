"""A study's key, and the cache of kernels, follow the revision of the kernels."""

import itertools

import programs
import revision

import tilefarm
from tilefarm.codegen import generators
from tilefarm.codegen.native.cpu_map import CpuMap
from tilefarm.codegen.revision import REVISION
from tilefarm.results.store import Store
from tilefarm.tuner import api
from tilefarm.tuner.farm.pool import LocalFarm
from tilefarm.tuner.tuning.compile_cache import CompileCache
from tilefarm.workers import software

ADVICE = "run `python tests/revision.py`, which raises the revision if it must"


def test_the_templates_write_what_they_did_at_this_revision():
    number, kernels = revision.recorded()
    assert number == REVISION > 1, ADVICE  # Runs that were stored without one are of revision 1.
    assert not revision.changed(kernels), ADVICE
    pairs = itertools.product(revision.DISPATCHES, revision.TARGETS)
    known = {name for pair in pairs for name in revision.templates(*pair)}
    assert known == {config["template"] for _, _, config, _ in kernels}, ADVICE


def test_a_change_to_a_template_is_noticed(monkeypatch):
    emit = CpuMap.emit
    monkeypatch.setattr(CpuMap, "emit", lambda *given: [emit(*given), emit(*given)])
    kernels = [kernel for kernel in revision.recorded()[1] if kernel[1] == "neon"]
    assert revision.changed(kernels) == ["map"]


def test_the_cache_of_kernels_follows_the_revision(monkeypatch):
    before = CompileCache()._software
    monkeypatch.setattr(software, "versions", software.versions.__wrapped__)
    monkeypatch.setattr(software, "REVISION", REVISION + 1)
    assert CompileCache()._software != before


def test_a_run_of_older_kernels_says_so_and_starts_again(
    tmp_path, monkeypatch, capsys, no_roofline
):
    (tmp_path / "model.mlir").write_text(programs.transpose(16, 8))
    sweep = {"input": tmp_path / "model.mlir", "targets": ["cpu"]}

    def resume():
        run = api.run_on(farm, sweep, tmp_path / "run", 2, True)
        return len(run.trials()), len(run.trials(outdated=True)), "".join(capsys.readouterr())

    with LocalFarm() as farm:
        with monkeypatch.context() as older:
            older.setattr(generators, "REVISION", 1)
            assert "older kernels" not in resume()[2]
        with Store(tmp_path / "run", write=True) as store, store.transaction():
            store.put_fact("versions", {"tilefarm": "0.1.0"})
        now, in_all, said = resume()
        assert (now, in_all) == (2, 4)
        assert "this run's 2 trials are of older kernels (revision 1;" in said

        monkeypatch.setattr(tilefarm, "__version__", "99.0")  # A release alone changes no key.
        now, in_all, said = resume()
        assert (now, in_all) == (2, 4)
        assert "older kernels" not in said
