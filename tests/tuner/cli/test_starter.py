import onnx
import pytest
from onnx import helper

from tilefarm.errors import InputError
from tilefarm.tuner.cli import init_sweep, signature
from tilefarm.tuner.sweep import loader

KERNELS = {
    "k.c": "/* void old(int a) { */ static void helper(int a) {}\n"
    "void k(const int n,\n  float a, const float *restrict x, double y[]) {}",
    "k.cpp": 'extern "C" void k(std::size_t n, float a, const float* x, double* __restrict y) {}',
    "k.cu": 'extern "C" __global__ void __launch_bounds__(f(1)) k(int n, float a,\n'
    "const float* __restrict__ x, // the input\n double *y)\n{}",
    "k.ll": "define internal void @helper() {\n}\ndefine ptx_kernel void @k(i32 %n, float %a, "
    "ptr addrspace(1) readonly %x, ptr addrspace(1) %y) {\n}",
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_kernels_arguments_come_from_its_signature(tmp_path, name, encoding):
    (tmp_path / name).write_text(KERNELS[name], encoding, newline="\r\n")
    kernel = loader.load(init_sweep.write(tmp_path / name)).sweep.kernel
    on_gpu = name in ("k.cu", "k.ll")
    assert (kernel.source, kernel.name, bool(kernel.workgroup_size)) == (name, "k", on_gpu)
    found = [(each.name, each.shape is not None, each.access) for each in kernel.arguments]
    assert found == [
        ("n", False, "in"),
        ("a", False, "in"),
        ("x", True, "in"),
        ("y", True, "inout"),
    ]
    assert (kernel.arguments[3].dtype == kernel.arguments[2].dtype) == (name == "k.ll")


def test_ptx_and_macros():
    (found,) = signature.signatures(".visible .entry k(.param .u32 n, .param .u64 x) {}", ".ptx")
    assert [(each.dtype, each.array) for each in found.arguments] == [
        ("int32", False),
        (None, True),
    ]
    text = "#ifndef A\n#define A 4\n#endif\n#if !defined(B)\n# define B 0\n#endif\n#define C 1"
    assert signature.macros(text) == {"A": 4, "B": 0}


def test_an_onnx_model_gets_its_dynamic_dimensions(tmp_path):
    x, y = (helper.make_tensor_value_info(n, 1, ["batch", "seq: len", 4]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y])
    onnx.save(helper.make_model(graph), tmp_path / "my #1 modèle.onnx")
    (tmp_path / "sweeps").mkdir()
    written = init_sweep.write(tmp_path / "my #1 modèle.onnx", tmp_path / "sweeps" / "s.yaml")
    sweep = loader.load(written).sweep
    assert (sweep.input, sweep.sizes) == ("../my #1 modèle.onnx", [{"batch": 1, "seq: len": 128}])


def test_a_new_sweep_takes_the_file_beside_it_and_is_never_overwritten(tmp_path):
    assert loader.load(init_sweep.write(tmp_path / "a.yaml")).sweep.input == "model.mlir"
    (tmp_path / "net.mlir").touch()
    assert loader.load(init_sweep.write(tmp_path / "b.yaml")).sweep.input == "net.mlir"
    (tmp_path / "net.yaml").write_text("mine")
    for name in ("net.mlir", "net.yaml"):
        with pytest.raises(InputError, match="exists"):
            init_sweep.write(tmp_path / name)
    assert (tmp_path / "net.yaml").read_text() == "mine"
