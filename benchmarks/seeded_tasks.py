"""Models of transformers at their real sizes, with seeded weights and items of many sizes.

Each function fills a folder, and returns the model's keys for `params.yaml`.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import common  # noqa: F401 - it puts the tests' helpers on the path
import numpy as np
import soundfile
import tiny_tasks as tiny
import transformers as hf
from PIL import Image, ImageDraw, ImageFont

MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
TEXTS, CLIPS, LINES = 256, 48, 64
PASSAGES = 8  # For each query.
Keys = dict[str, Any]


def _texts(words: int, seed: int) -> list[str]:
    """Their lengths are log-normal about `words`, each of which is 1.6 tokens."""
    lengths = np.random.default_rng(seed).lognormal(np.log(words), 0.5, TEXTS).astype(int) + 1
    return [" ".join(each) for each in tiny.sentences(lengths, seed)]


def text(head: str, classes: list[str], words: dict[str, int], folder: Path, _: Path) -> Keys:
    """MiniLM with a head. `words` has the usual length of each column."""
    source = tiny.save_text_model(folder, head, hf.BertConfig(**MINILM), classes)
    columns = [_texts(count, seed) for seed, count in enumerate(words.values())]
    if "text_pair" in words:
        columns[0] = [columns[0][number // PASSAGES] for number in range(TEXTS)]
    table = tiny.write_table(folder / "texts.csv", list(words), zip(*columns, strict=True))
    return tiny.keys(source, table)


def entities(folder: Path, _: Path) -> Keys:
    source = tiny.save_text_model(folder, "TokenClassification", hf.BertConfig(**MINILM), tiny.TAGS)
    sentences = ("".join(f"{word}\tO\n" for word in each.split()) for each in _texts(15, 0))
    (folder / "texts.conll").write_text("\n".join(sentences))
    return tiny.keys(source, folder / "texts.conll", labels="none")


def audio(head: str, has_mask: bool, folder: Path, _: Path) -> Keys:
    """wav2vec2-base. No two clips have one length, and with no mask none is padded."""
    (clips := folder / "clips").mkdir(parents=True)
    for number, seconds in enumerate(np.random.default_rng(0).uniform(2, 10, CLIPS)):
        wave = tiny.tones(10, number)[: int(16_000 * seconds)]
        soundfile.write(clips / f"{number}.wav", wave, 16_000)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
    (file := folder / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate(letters)}))
    processors = [hf.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask)]
    processors += [hf.Wav2Vec2CTCTokenizer(str(file))] if head == "CTC" else []
    config = hf.Wav2Vec2Config(feat_extract_norm="layer" if has_mask else "group", num_labels=12)
    return tiny.keys(tiny.save_model(folder, head, config, *processors), clips)


def image(head: str, parts: Any, folder: Path, photos: Path) -> Keys:
    """`parts` makes the config and the processor."""
    return tiny.keys(tiny.save_model(folder, head, *parts()), photos)


def upscaler(folder: Path, photos: Path) -> Keys:
    """Swin2SR's light model, on the photos at a third of their size."""
    (small := folder / "images").mkdir(parents=True)
    for file in sorted(photos.glob("*.jpg")):
        Image.open(file).reduce(3).save(small / file.name)
    sizes = {"embed_dim": 60, "depths": [6] * 4, "num_heads": [6] * 4}
    config = hf.Swin2SRConfig(upsampler="pixelshuffledirect", **sizes)
    return image("ImageToImage", lambda: (config, hf.Swin2SRImageProcessor()), folder, small)


def lines(folder: Path, _: Path) -> Keys:
    """PP-OCRv6's small recogniser, on lines of many widths."""
    (drawn := folder / "lines").mkdir(parents=True)
    font, letters = ImageFont.load_default(28), ["blank", *map(chr, range(0x4E00, 0x4E00 + 6000))]
    for number, words in enumerate(_texts(4, 0)[:LINES]):
        line = Image.new("RGB", (int(font.getlength(words)) + 8, 40), "white")
        ImageDraw.Draw(line).text((4, 2), words, "black", font)
        line.save(drawn / f"{number}.jpg")
    config = hf.PPOCRV6SmallRecConfig(head_out_channels=len(letters))
    processor = hf.PPOCRV6SmallRecImageProcessor(character_list=letters)
    return image("TextRecognition", lambda: (config, processor), folder, drawn)


def _segformer() -> tuple[Any, Any]:
    return hf.SegformerConfig(num_labels=150), hf.SegformerImageProcessor()


def _depth_anything() -> tuple[Any, Any]:
    resizing = {"keep_aspect_ratio": True, "ensure_multiple_of": 14}
    size = {"height": 518, "width": 518}
    return hf.DepthAnythingConfig(), hf.DPTImageProcessor(size=size, **resizing)


def _detr() -> tuple[Any, Any]:
    backbone = hf.ResNetConfig(out_indices=[4])
    return hf.DetrConfig(backbone_config=backbone, num_labels=91), hf.DetrImageProcessor()


def _vitpose() -> tuple[Any, Any]:
    backbone = hf.VitPoseBackboneConfig(hidden_size=384, out_indices=[12])
    return hf.VitPoseConfig(backbone_config=backbone, num_labels=17), hf.VitPoseImageProcessor()


MAKERS = {
    "text-classes": partial(text, "SequenceClassification", ["no", "yes"], {"text": 15}),
    "embedding": partial(text, "TextEncoding", [], {"text": 15}),
    "ranking": partial(text, "SequenceClassification", ["fit"], {"text": 5, "text_pair": 40}),
    "answers": partial(text, "QuestionAnswering", [], {"question": 7, "context": 90}),
    "entities": entities,
    "speech": partial(audio, "CTC", False),
    "masked-speech": partial(audio, "CTC", True),
    "audio-classes": partial(audio, "AudioClassification", False),
    "segformer": partial(image, "SemanticSegmentation", _segformer),
    "depth": partial(image, "DepthEstimation", _depth_anything),
    "detr": partial(image, "ObjectDetection", _detr),
    "vitpose": partial(image, "PoseEstimation", _vitpose),
    "upscaler": upscaler,
    "lines": lines,
}
