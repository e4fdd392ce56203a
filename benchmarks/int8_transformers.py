"""ModelOpt's INT8 transformer engine against trtforge's, both put through validation on a GPU.

    python benchmarks/int8_transformers.py bert|vit

The models are BERT-base and ViT-B/16 cut to two layers, with seeded random weights and data.
"""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import modelopt_tools
import torch
import transformers
from common import Project

from trtforge.compiler.graph import files
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.lower import open_lowering
from trtforge.evaluate.search import on_gpu
from trtforge.evaluate.validate.verdict import whose_fault
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator

INPUTS = {
    "bert": {"input_ids": {"shape": ["batch", 128], "dtype": "int64"}},
    "vit": {"pixel_values": ["batch", 3, 224, 224]},
}


def bert() -> Any:
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=1000)
    return transformers.BertModel(config, add_pooling_layer=False)


def vit() -> Any:
    return transformers.ViTModel(
        transformers.ViTConfig(num_hidden_layers=2), add_pooling_layer=False
    )


def bert_data() -> Iterator[Any]:
    yield torch.randint(1000, (24, 128), generator=torch.manual_seed(0))


def vit_data() -> Iterator[Any]:
    yield torch.randn(24, 3, 224, 224, generator=torch.manual_seed(0))


def main(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        project = Project(folder, precisions=["int8"], dataset={"calibration_samples": 2})
        source = f"int8_transformers:{name}"
        project.model(source=source, data=f"{source}_data", inputs=INPUTS[name])
        ours = project.run()["int8", 4]
        cell = Cell("net", "int8", 4)
        lowering = open_lowering(
            cell.settings("lower"), cell.prepared, cell.calibration, cell.support
        )
        with modelopt_tools.sandbox("ModelOpt failed.") as scratch:
            from modelopt.onnx.quantization import quantize

            quantize(
                str(files.save(lowering.source, scratch)),
                calibration_data_reader=modelopt_tools.Reader(lowering.feeds),
                calibration_method="max",
                calibration_eps=["cpu"],
                op_types_to_quantize=["MatMul"],
                output_path="by_hand.onnx",
            )
            by_hand = files.load(scratch / "by_hand.onnx")
        validator = open_validator(
            cell.settings("validate"), 4, cell.dataset, cell.prepared, cell.reference
        )
        emulated = validator.judge(emulator(by_hand))
        print(
            f"{name}, trtforge: {ours['status']} on {ours['validated_on']}, error "
            f"{ours['accuracy']['relative_error']}"
        )
        print(f"{name}, by hand, emulated: error {emulated.relative_error}")
        engine = on_gpu.judge(by_hand, validator, cell.settings("build").engine)
        print(
            f"{name}, by hand, engine: {engine.problems}; the fault is "
            f"{whose_fault(engine, emulated)}'s"
        )


if __name__ == "__main__":
    main(sys.argv[1])
