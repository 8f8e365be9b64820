"""The packaged examples and a matmul, for the benchmarks and the tests to vary."""

from typing import Any

from tilefarm.tuner.sweep import loader

MATMUL = """
func.func @main_graph(%a: tensor<128x384xf32>, %b: tensor<384x1536xf32>) -> tensor<128x1536xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<128x1536xf32>
  %sums = linalg.fill ins(%zero : f32) outs(%empty : tensor<128x1536xf32>) -> tensor<128x1536xf32>
  %c = linalg.matmul ins(%a, %b : tensor<128x384xf32>, tensor<384x1536xf32>)
                     outs(%sums : tensor<128x1536xf32>) -> tensor<128x1536xf32>
  return %c : tensor<128x1536xf32>
}"""


def sweep(name: str) -> dict[str, Any]:
    """Its keys, with file names that hold in any folder."""
    file = loader.load(loader.example(name))
    keys = file.sweep.model_dump(exclude_defaults=True)
    section = keys.get("kernel", keys)
    for key in section.keys() & {"input", "source", "reference"}:
        section[key] = str(file.resolve(section[key]))
    return keys
