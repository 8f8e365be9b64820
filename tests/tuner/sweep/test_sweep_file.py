import numpy as np
import pytest

from tilefarm.codegen.program import Argument
from tilefarm.errors import InputError
from tilefarm.tuner.plan import sizes
from tilefarm.tuner.sweep import loader

CLEAN = """\
name: café
input: linear.mlir
inputs:
  0: {shape: [D, 3584]}
sizes: [{D: 1, weight: 100}, {D: 4096}]
targets: [cpu, "cuda:sm_90"]
space:
  workgroup_size: [64, 128]
budget: {trials: 200, time: 1h30m}
tolerance: {rtol: 1e-3}
"""
ARGUMENTS = [Argument("x", "f16", (None, 3584)), Argument("scale", "f32", None)]


@pytest.fixture
def load(tmp_path):
    def write(text):
        path = tmp_path / "s.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return loader.load(path)

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n" + CLEAN.replace("4096", "4_096").replace("1h30m", "90 min").replace("1e-3", ".001"),
        CLEAN + "flags:\n",
    ],
)
def test_other_spellings_give_the_same_sweep(load, text):
    sweep = load(text).sweep
    assert sweep == load(CLEAN).sweep
    assert (sweep.name, sweep.budget.time, sweep.tolerance.rtol) == ("café", 5400, 0.001)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget", "bugdet", r"s\.yaml:9: bugdet: unknown key\. Did you mean 'budget'\?"),
        ("trials", "trails", r"s\.yaml:9: budget\.trails: .*'trials'"),
        ("shape", "shap", r"s\.yaml:4: .*'shape'"),
        ("rtol", "rtoll", r"s\.yaml:10: .*'rtol'"),
        ("input: linear.mlir", "", r"s\.yaml:1: input: this key is required"),
        ("sm_90", "sm90", r"s\.yaml:6: .*'cuda:sm_90'"),
        ("200", "1.000", r"s\.yaml:9: budget\.trials: should be a valid integer"),
        ("200", "0", r"s\.yaml:9: .*greater than or equal to 1"),
        ("128", "1,024", r"s\.yaml:8: 024 is ambiguous"),
        ("1h30m", "1:30", r"s\.yaml:9: .*not a duration"),
        ("café", "../x", r"s\.yaml:1: name: names a folder"),
        ("space:", "name: again\nspace:", r"s\.yaml:7: .*duplicate key"),
        ("  workgroup", "\tworkgroup", r"s\.yaml:8: "),
        ("name: ", "name:\N{NO-BREAK SPACE}", "no-break space"),
        (CLEAN, "", "a sweep is a mapping"),
        (CLEAN, "input: " + "[" * 5000, "deep"),
        (CLEAN, "input: &a [*a]", "deep"),
        (CLEAN, "input: [" + "1," * 30_000 + "]", "20000 values"),
        (CLEAN, f"```yaml\n{CLEAN}```", "take out the ``` lines"),
        (CLEAN, "#" * 100_000, "at most 64 KiB"),
    ],
    ids=lambda value: value[:14],
)
def test_a_mistake_is_named_with_its_line(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(CLEAN.replace(old, new))


def test_another_encoding_is_named(load):
    with pytest.raises(InputError, match="UTF-8"):
        load(CLEAN.encode("cp1252"))


def test_aliases_cannot_multiply_without_limit(load):
    lines = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)]
    with pytest.raises(InputError, match="20000 values"):
        load("\n".join(["a0: &a0 [x]", *lines]))


def test_defaults_are_stated(load):
    (size,), notes = sizes.resolve(load("input: x"), ARGUMENTS)
    assert (size.label, size.values[0].shape, size.values[1].scalar) == ("D=64", (64, 3584), 1.0)
    assert notes == ["no value given for input 1: using 1.0", "no `sizes` given: tuning for D=64"]


def test_an_input_file_gives_the_shape(load, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((5, 3584), np.float16))
    (size,), _ = sizes.resolve(
        load("input: x\ninputs: {x: {file: x.npy}, 1: {value: 2}}"), ARGUMENTS
    )
    assert (size.label, size.values[0].shape, size.values[1].scalar) == ("static", (5, 3584), 2.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sizes:\n- {d: 1}", r":3: sizes\.0\.d: no dynamic dimension"),
        ("sizes: [{D: -1}]", r":2: .*from 0 to 2\^40"),
        ("sizes: [{D: 1}, {D: 1}]", "listed twice"),
        ("sizes: [{weight: 2}]", "no value for D"),
        ("inputs:\n  0: {shape: [D, 3583]}", r":3: .*does not fit .*tensor<\?x3584xf16>"),
        ("inputs: {7: {value: 1}}", "no such input"),
        ("inputs: {scale: {shape: [1]}}", "is a scalar"),
        ("inputs: {x: {file: s.yaml}}", r"not a \.npy file"),
    ],
)
def test_sizes_that_do_not_fit_the_program(load, text, message):
    with pytest.raises(InputError, match=message):
        sizes.resolve(load(f"input: x\n{text}"), ARGUMENTS)
