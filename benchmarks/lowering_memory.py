"""The peak memory of lowering 2.4 GB of seeded weights. The target is 4 times their size.

    python benchmarks/lowering_memory.py FOLDER [decoder] [plain]

`decoder` has the sizes of Qwen3-0.6B. `plain` is an ONNX file of 36 wide products.
"""

import sys
from pathlib import Path

import onnx
from common import Project, graph, normal
from task_memory import peak_mib

import tiny_generators as tiny  # isort: skip - `common` puts it on the path

QWEN = {
    "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128,
    "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151_936,
    "tie_word_embeddings": True, "initializer_range": 0.02,
}  # fmt: skip
LAYERS, WIDTH = 36, 4096


def decoder(project: Project) -> None:
    source = tiny.save(tiny.generator("qwen3", QWEN), project.folder / "data/model")
    data = tiny.write_table(project.folder / "data/texts.csv", text=tiny.prompts())
    project.model(source=source, data=data, shapes={"prompt": 16, "output": 8})


def plain(project: Project) -> None:
    layers = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(p{n})" for n in range(LAYERS))
    model = graph(f"(float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS}) {{ {layers} }}")
    for n in range(LAYERS):
        weight = normal(WIDTH, WIDTH, seed=n, scale=(2 / WIDTH) ** 0.5)
        model.graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(weight, f"w{n}"))
    onnx.save(model, project.folder / "data/net.onnx", save_as_external_data=True)
    project.give(x0=normal(32, WIDTH))


def main(folder: str, *names: str) -> int:
    most = 0.0
    for name in names or ("decoder", "plain"):
        project = Project(Path(folder, name).resolve(), precisions=["fp16", "int8"])
        {"decoder": decoder, "plain": plain}[name](project)
        project.stage("probe")
        peaks = {s: peak_mib(project, s) for s in ("export", "check", "dataset", "prepare")}
        for precision in project.params["precisions"]:
            project.stage("support", "", precision)
            peaks[precision] = peak_mib(project, "lower", precision)
        size = (project.folder / "models/prepared/net/weights.bin").stat().st_size
        times = {stage: round(peak * 2**20 / size, 1) for stage, peak in peaks.items()}
        print(f"{name}, {size / 1e9:.2f} GB. Each peak over that: {times}", flush=True)
        most = max(most, times["fp16"], times["int8"])
    return int(most > 4)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
