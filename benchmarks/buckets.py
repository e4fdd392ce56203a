"""Length buckets on real sentences in their own order, with MiniLM at fp16 and batch 32.

    python benchmarks/buckets.py FOLDER TEXTS [DEVICE]

TEXTS has a sentence on each line. The targets are 1.5 times the rate of an engine that pads to the
limit, and no less than that of a dynamic engine that is called by hand, with each batch padded to
its longest. With `cpu` as the device, these are ONNX Runtime's rates and no engine's.
"""

import sys
from pathlib import Path

import numpy as np
from common import Project
from serving_speed import rate
from tokenizers import Tokenizer

from trtforge import Engine, Predictor
from trtforge.batching import chunks

MODEL, BATCH, LIMIT = "hf:sentence-transformers/all-MiniLM-L6-v2", 32, 128
PROJECTS = {
    "buckets": {"buckets": 4},
    "padded": {},
    "by hand": {"shapes": {"sequence": {"min": 8, "opt": 48, "max": LIMIT}}},
}


def bundle(folder: Path, texts: Path, **keys: object) -> Path:
    sampling = {"calibration_samples": 0, "evaluation_samples": 256}
    project = Project(
        folder, batch_sizes=[BATCH], dataset=sampling, package={"allow_emulated": True}
    )
    project.model(source=MODEL, data=str(texts), **keys).until("package")
    return folder / f"models/package/bundles/net_batch_{BATCH}"


def by_hand(engine: Engine, tokenizer: Tokenizer, texts: list[str]) -> list[list[float]]:
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    vectors = []
    for found in map(tokenizer.encode_batch, chunks(texts, BATCH)):
        feed = {n: np.array([getattr(e, fields[n]) for e in found]) for n in engine.input_names}
        vectors += engine.run(feed)["embedding"].tolist()
    return vectors


def main(folder: str, file: str, device: str = "0") -> int:
    texts, rates = Path(file).read_text().splitlines(), {}
    for name, keys in PROJECTS.items():
        path = bundle(Path(folder).resolve() / name, Path(file).resolve(), **keys)
        if name == "by hand":
            tokenizer = Tokenizer.from_file(str(path / "preprocessing/tokenizer.json"))
            tokenizer.enable_padding(pad_to_multiple_of=8)
            tokenizer.enable_truncation(LIMIT)
            with Engine.load(path, device=device) as engine:
                rates[name] = rate(
                    len(texts), lambda e=engine, t=tokenizer: by_hand(e, t, texts), 3
                )
        else:
            with Predictor.load(path, device=device) as predictor:
                rates[name] = rate(len(texts), lambda p=predictor: p(texts), 3)
        print(f"{name}: {rates[name]:,.0f} a second on device {device}.", flush=True)
    padded, dynamic = (rates["buckets"] / rates[name] for name in ("padded", "by hand"))
    print(f"Buckets have {padded:.2f} times the rate of padded, and {dynamic:.2f} of by hand.")
    return int(padded < 1.5 or dynamic < 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
