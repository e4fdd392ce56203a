"""Tiny seeded two-tower models with their own kinds of tokenizer, and images with texts."""

import csv
import io
import string

import numpy as np
import torch
import transformers
from PIL import Image

WORDS = ["a", "cat", "dog", "red", "photo", "of", "the", "on", "grass", "one", "two", "three"]
LAYERS = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
}  # fmt: skip
VISION = LAYERS | {"image_size": 32, "patch_size": 16}
POSITIONS = 24


def clip(folder, end_token=None):
    """OpenAI's checkpoints name 2 as their `end_token`, and are read at the highest token."""
    pieces = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {each: n for n, each in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=POSITIONS)
    text = _text(tokenizer) | {"eos_token_id": end_token or tokenizer.eos_token_id}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=16)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return _saved(folder, transformers.CLIPModel, config, processor, tokenizer)


def siglip(folder):
    """As in Google's checkpoints, the tokenizer is SentencePiece's and gives no mask."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS), model_writer=(trained := io.BytesIO()), model_type="char",
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2,
    )  # fmt: skip
    folder.mkdir(parents=True)
    (file := folder / "spiece.model").write_bytes(trained.getvalue())
    options = {"model_max_length": POSITIONS, "model_input_names": ["input_ids"]}
    tokenizer = transformers.SiglipTokenizer(str(file), **options)
    config = transformers.SiglipConfig(text_config=_text(tokenizer), vision_config=VISION)
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    return _saved(folder, transformers.SiglipModel, config, processor, tokenizer)


def captioned_images(folder, count=12):
    """The first image has two texts. Returns each row's file and text."""
    folder.mkdir(parents=True)
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        patches = random.integers(256, size=(4, 4, 3), dtype=np.uint8)
        size = random.integers(40, 90, 2).tolist()
        Image.fromarray(patches).resize(size).save(folder / f"{number}.jpg")
        rows.append((f"{number}.jpg", " ".join(random.choice(WORDS, 1 + number % 9))))
    rows.append(("0.jpg", "A Photo, of the cat!"))
    with (folder / "metadata.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("file_name", "text"), *rows])
    return [(folder / name, text) for name, text in rows]


def in_transformers(folder, rows, **padding):
    """The vectors of the images and those of the texts, as the model's card says to get them."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    images, texts = [Image.open(file) for file, _ in rows], [text for _, text in rows]
    inputs = processor(text=texts, images=images, truncation=True, return_tensors="pt", **padding)
    with torch.no_grad():
        outputs = transformers.AutoModel.from_pretrained(folder)(**inputs)
    return outputs.image_embeds.numpy(), outputs.text_embeds.numpy()


def _text(tokenizer):
    tokens = {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")}
    return LAYERS | tokens | {"vocab_size": len(tokenizer), "max_position_embeddings": POSITIONS}


def _saved(folder, kind, config, *processors):
    torch.manual_seed(0)
    for each in (kind(config), *processors):
        each.save_pretrained(folder)
    return folder
