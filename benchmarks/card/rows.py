"""The programs that gpu.py measures, and their sizes."""

from pathlib import Path

from card import dumps
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.program import Program, input_node, read_extract

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
SOFTMAX = """
func.func @main_graph(%x: tensor<?x1024xf32>) -> tensor<?x1024xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x1024xf32>
  %e = tensor.empty(%rows) : tensor<?x1024xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<?x1024xf32>)
                      outs(%e : tensor<?x1024xf32>) -> tensor<?x1024xf32>
  return %y : tensor<?x1024xf32>
}"""
# Rows, or elements. `nonzero`, `flat_index` and `softmax` have 2^26 elements. Attention is static.
SIZES = {
    "linear": [1, 16, 256, 4096],
    "attention": [2048],
    "nonzero": [2**26],
    "flat_index": [2**16],
    "softmax": [2**16],
}
SMALL = {"linear": [1], "nonzero": [2**14], "flat_index": [16], "softmax": [16]}
DUMPS = {"linear": ("003_*", dumps.linear), "flat_index": ("001_*", dumps.flat_index)}
SCALARS = [1024, -9, 100]  # flat_index's arguments after its rows


def launch_of(program: Program, size: int) -> Launch:
    scalars = {input_node(i): value for i, value in enumerate([size, *SCALARS])}
    return program.sites[0].calls[0].launch({input_node(0, 0): size, **scalars})


def source_of(name: str) -> bytes:
    return SOFTMAX.encode() if name == "softmax" else (CONFIGS / f"{name}.mlir").read_bytes()


def read_program(path: Path) -> Program:
    return read_extract(path.read_bytes(), str(path)).programs[0]
