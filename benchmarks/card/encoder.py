"""A whole f16 model, for IREE and for PyTorch: the layers of a BERT-base encoder.

The weights are arguments, and all layers share them, so that no file of weights need travel.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

HEAD = 64  # the width of one


@dataclass(frozen=True)
class Encoder:
    batch: int = 8
    tokens: int = 512
    width: int = 768
    layers: int = 12

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, hidden = self.width, 4 * self.width
        sides = dict.fromkeys("qkvo", (width, width)) | {
            "up": (width, hidden),
            "down": (hidden, width),
        }
        return {
            "x": (self.batch, self.tokens, width),
            **{f"{name}_weight": each for name, each in sides.items()},
            **{f"{name}_bias": each[1:] for name, each in sides.items()},
            **{f"norm{i}_{part}": (width,) for i in (1, 2) for part in ("scale", "bias")},
        }


def sized(small: bool) -> Encoder:
    return Encoder(1, 16, 2 * HEAD, 1) if small else Encoder()


def inputs(model: Encoder) -> dict[str, np.ndarray]:
    """Random values of the sizes that a trained model has."""
    rng, found = np.random.default_rng(0), {}
    for name, shape in model.shapes.items():
        spread = 1 if name == "x" else 0.02
        mean = 1 if name.endswith("scale") else 0
        found[name] = rng.normal(mean, spread, shape).astype(np.float16)
    return found


def write_onnx(path: Path, model: Encoder) -> None:
    """As `torch.onnx.export` spells such a model, with attention as matmul, softmax and matmul."""
    import onnx
    from onnx import helper

    nodes: list[Any] = []

    def op(kind: str, *operands: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, operands, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value: np.ndarray) -> str:
        return op("Constant", value=onnx.numpy_helper.from_array(value))

    def linear(x: str, name: str) -> str:
        return op("Add", op("MatMul", x, f"{name}_weight"), f"{name}_bias")

    def heads(x: str, *order: int) -> str:
        shape = constant(np.array([model.batch, model.tokens, model.width // HEAD, HEAD]))
        return op("Transpose", op("Reshape", x, shape), perm=order)

    def norm(x: str, i: int) -> str:
        return op("LayerNormalization", x, f"norm{i}_scale", f"norm{i}_bias", axis=-1)

    x = "x"
    for _ in range(model.layers):
        q, v = (heads(linear(x, name), 0, 2, 1, 3) for name in "qv")
        scores = op("MatMul", q, heads(linear(x, "k"), 0, 2, 3, 1))
        scale = constant(np.array(1 / math.sqrt(HEAD), np.float16))
        mixed = op("MatMul", op("Softmax", op("Mul", scores, scale), axis=-1), v)
        mixed = op("Transpose", mixed, perm=(0, 2, 1, 3))
        mixed = op("Reshape", mixed, constant(np.array(model.shapes["x"])))
        x = norm(op("Add", x, linear(mixed, "o")), 1)
        x = norm(op("Add", x, linear(op("Gelu", linear(x, "up")), "down")), 2)
    described = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, shape)
        for name, shape in [*model.shapes.items(), (x, model.shapes["x"])]
    ]
    graph = helper.make_graph(nodes, "main_graph", described[:-1], described[-1:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)


def in_torch(model: Encoder, given: dict[str, Any]) -> Any:
    """The same model as its users write it, with PyTorch's fused attention."""
    from torch.nn import functional

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, given[f"{name}_weight"].T, given[f"{name}_bias"])

    def norm(x: Any, i: int) -> Any:
        return functional.layer_norm(
            x, (model.width,), given[f"norm{i}_scale"], given[f"norm{i}_bias"]
        )

    x = given["x"]
    for _ in range(model.layers):
        q, k, v = (linear(x, name).unflatten(-1, (-1, HEAD)).transpose(1, 2) for name in "qkv")
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        x = norm(x + linear(mixed, "o"), 1)
        x = norm(x + linear(functional.gelu(linear(x, "up")), "down"), 2)
    return x
