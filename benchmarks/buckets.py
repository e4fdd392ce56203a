"""Length buckets on real sentences in their own order, at fp16 and batch 32.

    python benchmarks/buckets.py FOLDER TEXTS [--bert] [--limit 128] [--device 0]

TEXTS has a sentence on each line. The model is MiniLM or, with `--bert`, BERT-base with seeded
random weights. Bundles that are in FOLDER already are used again. The targets are 1.5 times the
rate of an engine that pads to the limit, and no less than that of a dynamic engine that is called
by hand, with each batch padded to its longest. With `cpu` as the device, these are ONNX Runtime's
rates and no engine's.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import QUICK, Project
from serving_speed import rate
from tokenizers import Tokenizer

from trtforge import Engine, Predictor
from trtforge.core.batching import chunks
from trtforge.core.isolation import Isolated, isolated

MINILM, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 32
BUNDLE = f"models/package/bundles/net_batch_{BATCH}"


def save_bert(folder: Path) -> None:
    import torch
    import transformers as hf

    torch.manual_seed(0)
    hf.BertModel(hf.BertConfig()).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)


def build(folder: Path, texts: Path, is_bert: bool, limit: int) -> None:
    source = folder / "bert" if is_bert else MINILM
    if is_bert and not (folder / "bert").exists():
        isolated("transformers", save_bert, source)
    sampling, calls = {"calibration_samples": 0, "evaluation_samples": 2 * BATCH}, []
    for name, keys in {
        "buckets": {"shapes": {"sequence": limit}, "buckets": 4},
        "padded": {"shapes": {"sequence": limit}},
        "by hand": {"shapes": {"sequence": {"min": 8, "opt": min(48, limit), "max": limit}}},
    }.items():
        if not (folder / name / BUNDLE).exists():
            project = Project(
                folder / name,
                batch_sizes=[BATCH],
                dataset=sampling,
                benchmark=QUICK | {"items": False},
                package={"allow_emulated": True},
            )
            project.model(source=f"hf:{source}", data=str(texts), **keys)
            calls.append(Isolated("the pipeline", project.until, "package"))
    for call in calls:
        call.result()


def by_hand(engine: Engine, tokenizer: Tokenizer, texts: list[str]) -> list[list[float]]:
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    vectors = []
    for found in map(tokenizer.encode_batch, chunks(texts, BATCH)):
        feed = {n: np.array([getattr(e, fields[n]) for e in found]) for n in engine.input_names}
        vectors += engine.run(feed)["embedding"].tolist()
    return vectors


def main() -> int:
    parser = argparse.ArgumentParser()
    for name in ("folder", "texts"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--bert", action="store_true")
    parser.add_argument("--limit", type=int, default=128)
    parser.add_argument("--device", default="0")
    given = parser.parse_args()
    build(given.folder, given.texts, given.bert, given.limit)
    texts, rates = given.texts.read_text().splitlines(), {}
    for name in ("buckets", "padded"):
        with Predictor.load(given.folder / name / BUNDLE, device=given.device) as predictor:
            rates[name] = rate(len(texts), lambda p=predictor: p(texts))
    bundle = given.folder / "by hand" / BUNDLE
    tokenizer = Tokenizer.from_file(str(bundle / "preprocessing/tokenizer.json"))
    tokenizer.enable_padding(pad_to_multiple_of=8)
    tokenizer.enable_truncation(given.limit)
    with Engine.load(bundle, device=given.device) as engine:
        rates["by hand"] = rate(len(texts), lambda: by_hand(engine, tokenizer, texts))
    for name, each in rates.items():
        print(f"{name}: {each:,.0f} a second on device {given.device}.")
    padded, dynamic = (rates["buckets"] / rates[name] for name in ("padded", "by hand"))
    print(f"Buckets have {padded:.2f} times the rate of padded, and {dynamic:.2f} of by hand.")
    return int(padded < 1.5 or dynamic < 1)


if __name__ == "__main__":
    sys.exit(main())
