import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["TILEFARM_TRITON"] = "off"  # Sweeps are the same with and without it, unless they ask.

FAKE_GPU = str(Path(__file__).parent / "fake_gpu")
REAL = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "hip")]


def _plug_in_fakes(monkeypatch, tmp_path_factory):
    pytest.importorskip("hip")
    if not shutil.which("cc"):
        pytest.skip("the fake drivers need cc")
    monkeypatch.syspath_prepend(FAKE_GPU)
    monkeypatch.setenv("PYTHONPATH", FAKE_GPU, prepend=os.pathsep)
    monkeypatch.setenv("FAKE_GPU_IMAGES", str(tmp_path_factory.getbasetemp() / "images"))
    shelf, patch = import_module("fake_shelf"), partial(monkeypatch.setattr, raising=False)
    for name in shelf.WATCHED:  # for the images that this process makes itself
        shelf.watch(import_module(name), patch)


@pytest.fixture
def fake_gpus(monkeypatch, tmp_path_factory):
    """Processes that start from now on see a fake NVIDIA card and a fake AMD card."""
    _plug_in_fakes(monkeypatch, tmp_path_factory)


@pytest.fixture(scope="module")
def fake_gpus_for_module(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        _plug_in_fakes(monkeypatch, tmp_path_factory)
        yield


def _opened(request, kind, must_exist=False):
    from device_bench import Bench

    made = Bench(kind)
    request.addfinalizer(made.child.close)
    if made.info is None and not must_exist:
        pytest.skip(f"no {kind} device: {made.reason}")
    assert made.info, made.reason
    return made


@pytest.fixture(params=["cpu", "fake cuda", "fake hip", *REAL])
def bench(request):
    """Each kind of device, in a process that is new."""
    fake, _, kind = request.param.rpartition(" ")
    if fake:
        request.getfixturevalue("fake_gpus")
    return _opened(request, kind, must_exist=bool(fake))


@pytest.fixture(scope="module", params=REAL)
def card(request):
    """Each real card, in one process for all of a file's tests."""
    return _opened(request, request.param)


@pytest.fixture
def no_roofline(monkeypatch):
    """Sweeps do without the card's limits, which take longer to measure than a tiny search."""
    monkeypatch.setattr("tilefarm.tuner.tuning.limits.measure", lambda *_: iter(()))


@pytest.fixture(scope="session")
def tune(tmp_path_factory):
    """Runs a sweep over some MLIR with local workers, which start faster than Ray."""
    from tilefarm.tuner import api
    from tilefarm.tuner.farm.pool import LocalFarm

    def run(text, folder=None, **sweep):
        folder = folder or tmp_path_factory.mktemp("sweep")
        (folder / "model.mlir").write_text(text)
        sweep = {"input": folder / "model.mlir", "targets": ["cpu"], **sweep}
        with LocalFarm() as farm:
            return api.run_on(farm, sweep, folder / "run", None, False)

    return run


@pytest.fixture
def offline(tmp_path):
    """Runs a shell script in a network namespace that has only loopback. Every Ray starts here."""
    ip = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    if not ip or not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Stops Ray's cloud probe, if it ran.

    def run(script, **variables):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.run(
            [*unshare, "bash", "-ec", f"{ip} link set lo up\n{script}"],
            cwd=tmp_path,
            env={**os.environ, "HOME": str(home), "PATH": path, **variables},
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


def pytest_configure(config):
    """Give each parallel test process its own locks: no test asserts a speed, so none need wait.

    They share one new cache of kernels.
    """
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["TILEFARM_CACHE"] = cache.name
    if hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["TMPDIR"] = tempfile.tempdir = folder.name
