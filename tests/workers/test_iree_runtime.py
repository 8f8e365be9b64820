"""IREE's runtime on a GPU, behind the interposer: on the fakes, and on real cards."""

import ctypes
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import programs
import pytest
from device_bench import outputs
from test_devices import CARDS, GPUS

from tilefarm.codegen.iree import tools
from tilefarm.codegen.source import hiprtc
from tilefarm.errors import TilefarmError
from tilefarm.workers.iree import forwarding, profile, runtime

pytest.importorskip("iree.runtime")
pytest.importorskip("iree.compiler")

KIND = "tensor<64x64xf32>"
INITIALIZED = f"""
util.global private @square : {KIND}
util.initializer {{
  %x = util.unfoldable_constant dense<3.0> : {KIND}
  %y = arith.mulf %x, %x : {KIND}
  util.global.store %y, @square : {KIND}
  util.return
}}
func.func @main(%x: {KIND}) -> {KIND} {{
  %square = util.global.load @square : {KIND}
  %y = arith.addf %x, %square : {KIND}
  return %y : {KIND}
}}"""


def compiled(bench, text, *flags):
    every = [*tools.target_flags(bench.info.target), *flags]
    return bench.call(partial(tools.iree_compile, text.encode(), every)).data


@GPUS
def test_a_program_is_profiled_and_is_right_afterwards(bench):
    """The fakes have only the names libcuda.so.1 and libamdhip64.so.7, which IREE does not try."""
    module = compiled(bench, programs.chain(16, 32, layers=3))
    rng = np.random.default_rng(0)
    x, w, b = ((rng.standard_normal(s) / 8).astype("f2") for s in ((16, 32), (32, 32), 32))
    call = runtime.Invocation("main", [x, w, b])
    (usage,) = bench.call(partial(profile.profile, module, call, bench.info)).values()
    assert usage.calls == 3 and usage.total_us > 0
    (got,) = bench.call(partial(outputs, module, call, bench.info))
    for _ in range(3):
        x = (x.astype("f4") @ w.astype("f4")).astype("f2") + b
    np.testing.assert_allclose(got, x, atol=3e-3)


@CARDS
def test_an_initializer_is_launched_while_iree_holds_pythons_lock(bench):
    module = compiled(bench, INITIALIZED, "--iree-opt-const-eval=false")
    call = runtime.Invocation("main", [np.ones((64, 64), "f4")])
    assert (bench.call(partial(outputs, module, call, bench.info))[0] == 10).all()


def test_a_forwarding_library_gives_its_own_symbols_and_those_of_the_one_behind():
    answer = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 42)
    forwarding.load(
        "libfront.so", "libc.so.6", {"rand": ctypes.cast(answer, ctypes.c_void_p).value}
    )
    library = ctypes.CDLL("libfront.so")
    assert (library.rand(), library.abs(-7)) == (42, 7)


def test_a_hiprtc_that_does_not_load_says_why(monkeypatch, tmp_path):
    def load(name):
        raise OSError("libamd_comgr.so: cannot open shared object file")

    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libhiprtc.so").touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(hiprtc.ctypes, "CDLL", load)
    with pytest.raises(TilefarmError, match=r"libhiprtc\.so does not load: libamd_comgr"):
        hiprtc._library.__wrapped__()


def test_hiprtc_is_found_in_rocms_wheels(monkeypatch):
    wheels = SimpleNamespace(find_libraries=lambda name: ["libm.so.6"] * (name == "hiprtc"))
    monkeypatch.setitem(sys.modules, "rocm_sdk", wheels)
    for name in ("ROCM_PATH", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    assert hiprtc._library.__wrapped__()._name == "libm.so.6"
