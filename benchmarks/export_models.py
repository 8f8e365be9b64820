"""Writes ResNet-18 and distilgpt2 as ONNX files for models.py. It needs torch and transformers.

python benchmarks/export_models.py DIR
"""

import sys
from pathlib import Path

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            return self.model(x).logits
        # Given whole, the causal mask is a constant; the library's own cannot be traced.
        mask = torch.full((x.shape[1],) * 2, torch.finfo(torch.float32).min).triu(1)[None, None]
        return self.model(x, attention_mask=mask, use_cache=False).logits


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    gpt = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    examples = {
        "resnet18": (resnet, torch.zeros(1, 3, 224, 224)),
        "distilgpt2": (gpt, torch.zeros(1, 64).long()),
    }
    for name, (model, x) in examples.items():
        torch.onnx.export(
            Logits(model).eval(), (x,), folder / f"{name}.onnx", opset_version=17, dynamo=False
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
