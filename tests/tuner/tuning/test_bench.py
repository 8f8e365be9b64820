import shutil
import time

import pytest

import tilefarm
from tilefarm.results.store import Store
from tilefarm.tuner.farm.pool import LocalFarm
from tilefarm.tuner.sweep import loader
from tilefarm.tuner.tuning import benchmark_set, benchmarking
from tilefarm.workers.timing import clock

SOURCE = """
void k(int n, const float *x, float *y) {
  for (volatile int again = 0; again < WORK * %d; again++)
    for (int i = 0; i < n; i++) y[i] = x[i] + WRONG;
}
"""
SWEEP = """
kernel:
  source: k.c
  name: k
  arguments:
    - {name: n, dtype: int32, value: 4096}
    - {name: x, dtype: float32, shape: [n]}
    - {name: y, dtype: float32, shape: [n], access: out}
space: {WORK: [20, 1], WRONG: [0, 1]}
"""
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    (folder / "k.c").write_text(SOURCE % 1)
    (folder / "k.yaml").write_text(SWEEP + "configs: [{WORK: 1}, {WRONG: 1}]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(benchmarking, "PASSES", 2)
        patch.setattr(benchmarking, "ROUNDS", 6)
        patch.chdir(folder)
        yield tilefarm.bench("k.yaml", seconds=0, progress=False)


def test_listed_configs_are_checked_and_timed_in_blocks(first):
    table = first.trials()
    assert (first.folder.name, list(table.status)) == ("k-bench", ["ok", "ok", "wrong_result"])
    assert list(table.param_WORK) == [20, 1, 20]
    assert list(first.best().trial) == [2]
    with Store(first.folder) as store:
        trial = store.trial(1)
    blocks = trial.conditions["blocks"]
    assert len(blocks) == 12
    assert sum(len(block["paces_us"]) for block in blocks) == len(trial.samples_us)


def test_a_run_is_timed_again_from_its_files_as_they_are_now(first):
    (first.folder.parents[1] / "k.c").write_text(SOURCE % 10)
    second = tilefarm.bench(first, "again", seconds=0, against=first, progress=False)
    assert len(second.trials()) == 3
    found = tilefarm.compare(first, second)
    rows = found.table.set_index("kernel")
    assert list(rows.verdict[["baseline", "WORK=1", "WRONG=1"]]) == [
        "slower",
        "slower",
        "undecided",
    ]
    assert rows.note["baseline"] == "timed side by side"
    assert found.regressed


def test_a_config_that_no_study_allows_is_refused_at_its_line(first, tmp_path):
    shutil.copy("k.c", tmp_path)
    faults = {"WROK: 1": "Did you mean 'WORK'", "WORK: 7": "add it under `space`"}
    with LocalFarm() as farm:
        for config, message in faults.items():
            (tmp_path / "k.yaml").write_text(f"{SWEEP}configs:\n  - {{{config}}}")
            with pytest.raises(tilefarm.InputError, match=f"k.yaml:11: .*{message}"):
                benchmark_set.of_sweep(loader.load(tmp_path / "k.yaml"), farm)


def test_the_stopwatch_counts_the_time_for_which_a_kernel_waits():
    assert clock.elapsed_us(lambda: time.sleep(0.01)) >= 10_000
