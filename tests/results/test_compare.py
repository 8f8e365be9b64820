import json

import numpy as np
import pytest

import tilefarm
from tilefarm.results import change
from tilefarm.results.store import Final, Store, Study, Trial
from tilefarm.tuner.cli import main


def blocks(rng, time_us, busy, power=1.0, count=48):
    """A machine that is 1.6 times as slow for the share `busy` of its moments."""
    paces = np.where(rng.random((count, 2)) < busy, 1.6, 1.0).repeat(4, axis=1)
    times = time_us * paces**power * rng.lognormal(0, 0.03, paces.shape)
    return list(zip(times, paces * rng.lognormal(0, 0.01, paces.shape), strict=True))


@pytest.mark.parametrize("power", [0, 1.5])
def test_a_change_in_the_machine_is_told_from_a_change_in_the_kernel(power):
    rng = np.random.default_rng(0)
    for before, after in ((0.2, 0.8), (0.8, 0.2)):
        for factor, verdict in ((1, "same"), (1.15, "slower"), (0.85, "faster")):
            sides = blocks(rng, 100, before, power), blocks(rng, 100 * factor, after, power)
            found = change.between(*sides)
            assert found.verdict(change.THRESHOLD) == verdict
            assert found.low < factor < found.high


@pytest.mark.parametrize("power", [0, 1.5])
def test_runs_with_no_moment_alike_are_undecided(power):
    rng = np.random.default_rng(0)
    found = change.between(blocks(rng, 100, 0, power), blocks(rng, 100, 1, power))
    assert found.verdict(change.THRESHOLD) == "undecided"


@pytest.fixture
def stored(tmp_path):
    """A run with a baseline for each keyword: its time, or the status that it failed with."""

    def make(name, card="Xeon", cache="warm", driver="1", benched=True, **kernels):
        rng = np.random.default_rng(list(name.encode()))
        with Store(tmp_path / name, True) as store, store.transaction():
            store.put_fact("studies", list(kernels))
            store.put_fact("devices", {"host/cpu": {"card": card, "driver": driver}})
            for key, value in kernels.items():
                store.put(Study(key, key, ["static"], "cpu", card, cache, 1, "", {}))
                if isinstance(value, str):
                    store.put(Trial(key, {}, "source", True, value, 0, message="why"))
                    continue
                taken = blocks(rng, value, 0, count=8)
                listed = [{"samples": len(t), "paces_us": list(paces)} for t, paces in taken]
                timed = {"time_us": value, "samples_us": [s for t, _ in taken for s in t]}
                timed["conditions"] = {"roles": ["baseline"], "blocks": listed} if benched else {}
                number = store.put(Trial(key, {}, "source", True, "ok", 0, **timed))
                store.put(Final(key, "", {}, number, value, value, 1, 1, 1, "same"))
        return str(tmp_path / name)

    return make


def test_each_row_gets_a_verdict_and_a_regression_exits_with_1(stored, capsys):
    before = stored("a", same=10, slow=10, fast=10, gone=10, bad=10, mended="crashed")
    after = stored("b", driver="2", same=10, slow=12, fast=8, new=1, bad="wrong_result", mended=1)
    assert main(["compare", before, after, "--format", "json"]) == 1
    out, err = capsys.readouterr()
    verdicts = {row["dispatch"]: row["verdict"] for row in json.loads(out)}
    unsure = dict.fromkeys(["gone", "new", "mended"], "undecided")
    assert (
        verdicts == {"same": "same", "slow": "slower", "fast": "faster", "bad": "broken"} | unsure
    )
    assert "driver: 1, and then 2" in err
    assert "2 of 7" in err


def test_the_threshold(stored, capsys):
    runs = ["compare", stored("a", k=10), stored("b", k=12)]
    assert [main([*runs, "--threshold", limit]) for limit in ("10", "25%", "-3")] == [1, 0, 2]
    with pytest.raises(SystemExit):
        main([*runs, "--threshold", "0.1"])
    assert "write 10% or 0.1%" in capsys.readouterr().err


def test_what_can_be_compared(stored):
    before = stored("a", k=10)
    moved = tilefarm.compare(tilefarm.open(before), stored("b", card="EPYC", k=20))
    assert moved.regressed
    assert moved.differences.to_numpy().tolist() == [["card", "Xeon", "EPYC"]]
    for unsure in (stored("c", cache="cold", k=20), stored("d", benched=False, k=13)):
        assert list(tilefarm.compare(before, unsure).table.verdict) == ["undecided"]
    with pytest.raises(tilefarm.InputError, match="no timed kernel in common"):
        tilefarm.compare(before, stored("e", other=10))
