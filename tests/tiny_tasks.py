"""A small seeded model for each task, with its data, made with no network.

Each function fills a folder, and returns the model's keys for `params.yaml`. The data is
model-labelled, with some labels then spoilt, so that a score is neither 0 nor 1.
"""

import csv
import json
import string

import independent
import numpy as np
import onnx
import torch
import transformers
from graphs import graph, ints
from PIL import Image, ImageDraw
from tiny_objects import instances, poses, rotated
from tiny_readers import lines

CLASSES = ["red", "green", "blue"]
CATEGORIES = [7, 2, 40]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
WORDS = ["ada", "bo", "lima", "oslo", "met", "left", "saw", "in", "at", "river", "boat", "old"]
ENDINGS = ["s", "ing", "er"]
LAYERS = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
}  # fmt: skip
SOUND_LAYERS = LAYERS | {
    "conv_dim": (16, 16), "conv_kernel": (40, 16), "conv_stride": (20, 16),
    "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip


def save_model(folder, head, config, *processors, classes=()):
    """With weights that are large enough for the answers to depend on the input."""
    if classes:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.numel() and "parametrizations" not in name:
            is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
            weight.data.normal_(0, 1 if is_table else weight[0].numel() ** -0.5)
    for module in model.modules():
        if "BatchNorm" in type(module).__name__:
            module.weight.data.fill_(1)
    for each in (model, *processors):
        each.save_pretrained(folder / "model")
    return folder / "model"


def keys(source, data, **others):
    prefix = "" if source.suffix == ".onnx" else "hf:"
    return {"source": f"{prefix}{source}", "data": str(data)} | {
        key: str(value) for key, value in others.items()
    }


def write_table(file, headings, rows):
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([headings, *rows])
    return file


def write_pictures(folder, count):
    """Two rectangles on black, in pictures of three shapes. Gives their boxes and classes."""
    folder.mkdir(parents=True)
    random, found = np.random.default_rng(0), {}
    for number in range(count):
        picture, file = (
            Image.new("RGB", [(128, 96), (96, 128), (128, 128)][number % 3]),
            f"{number:03}.png",
        )
        found[folder / file] = own = []
        for corner in (0, 48):
            left, top = (corner + random.integers(2, 10, 2)).tolist()
            own.append([left, top, left + 32, top + 32, kind := int(random.integers(3))])
            colour = tuple(int(random.integers(200, 256)) * (at == kind) for at in range(3))
            ImageDraw.Draw(picture).rectangle([left, top, left + 31, top + 31], colour)
        picture.save(folder / file)
    return found


def write_coco(file, boxes):
    """Its category numbers are sparse and out of order, and its last box is a crowd."""
    images = [{"id": 10 + at, "file_name": each.name} for at, each in enumerate(boxes)]
    annotations = [
        {"image_id": 10 + at, "category_id": CATEGORIES[int(n)], "bbox": [x, y, r - x, b - y]}
        | {"area": (r - x) * (b - y), "iscrowd": 0}
        for at, own in enumerate(boxes.values())
        for x, y, r, b, n in own
    ]
    annotations[-1]["iscrowd"] = 1
    document = {
        "images": images,
        "categories": [{"id": n, "name": c} for n, c in zip(CATEGORIES, CLASSES, strict=True)],
        "annotations": [each | {"id": at} for at, each in enumerate(annotations, 1)],
    }
    file.write_text(json.dumps(document))
    return file


def yolo_graph():
    """YOLOv8's raw head, [batch, 4 + classes, cells]. A cell finds a colour, and its middle."""
    ramp = np.arange(64, dtype="f") + 0.5
    return graph(
        """(float[batch, 3, 64, 64] images) => (float[batch, 7, 144] output0) {
            lit = Conv(images, purity)
            pure = Relu(lit)
            amounts = AveragePool<kernel_shape=[20, 20], strides=[4, 4]>(pure)
            any = Conv(pure, twice)
            placed = Mul(any, places)
            moments = AveragePool<kernel_shape=[20, 20], strides=[4, 4]>(placed)
            mass = Conv(amounts, ones, least)
            middles = Div(moments, mass)
            sides = Conv(amounts, growth, side)
            logits = Conv(amounts, gain, bar)
            chances = Sigmoid(logits)
            cells = Concat<axis=1>(middles, sides, chances)
            output0 = Reshape(cells, flat)
        }""",
        purity=(2 * np.eye(3, dtype="f") - 1)[..., None, None],
        ones=np.ones((1, 3, 1, 1), "f"),
        twice=np.ones((2, 3, 1, 1), "f"),
        places=np.array(np.meshgrid(ramp, ramp))[None],
        least=np.float32([1e-3]),
        growth=np.full((2, 3, 1, 1), 4, "f"),
        side=np.float32([13, 13]),
        gain=20 * np.eye(3, dtype="f")[..., None, None],
        bar=np.float32([-9] * 3),
        flat=ints(0, 7, 144),
    )


def yolo(folder, count=12):
    """Its labels are the rectangles that were drawn."""
    boxes, labels = write_pictures(folder / "images", count), folder / "labels"
    labels.mkdir()
    (labels / "classes.txt").write_text("\n".join(CLASSES))
    for file, own in boxes.items():
        size = Image.open(file).size * 2
        rows = [(n, *np.divide([x + 16, y + 16, 32, 32], size)) for x, y, _, _, n in own]
        np.savetxt(labels / f"{file.stem}.txt", rows, "%g")
    write_coco(folder / "coco.json", boxes)
    onnx.save(yolo_graph(), folder / "yolo.onnx")
    return keys(folder / "yolo.onnx", folder / "images", labels=labels, task="detection")


def detection(folder, count=9, config=None, processor=None):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32], depths=[1], layer_type="basic", out_indices=[1]
    )
    config = config or transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=6, encoder_layers=0, decoder_layers=1,
        encoder_attention_heads=2, decoder_attention_heads=2, decoder_ffn_dim=32,
    )  # fmt: skip
    size = {"shortest_edge": 96, "longest_edge": 160}
    processor = processor or transformers.DetrImageProcessor(size=size)
    source = save_model(folder, "ObjectDetection", config, processor, classes=CLASSES)
    files = list(write_pictures(folder / "images", count))
    best = (r[np.argsort(-r[:, 4])[:2]] for r in independent.boxes(source, files))
    true = [
        (rows[:, [0, 1, 2, 3, 5]] + [0, 0, at % 4, 0, 0]).tolist() for at, rows in enumerate(best)
    ]
    labels = write_coco(folder / "coco.json", dict(zip(files, [[], *true[1:]], strict=True)))
    return keys(source, folder / "images", labels=labels)


def segmentation(folder, count=9, config=None, processor=None, head="SemanticSegmentation"):
    config = config or transformers.SegformerConfig(
        num_encoder_blocks=1, depths=[1], sr_ratios=[4], hidden_sizes=[16], patch_sizes=[7],
        strides=[4], num_attention_heads=[1], mlp_ratios=[1], decoder_hidden_size=16,
    )  # fmt: skip
    processor = processor or transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    source = save_model(folder, head, config, processor, classes=CLASSES)
    files = list(write_pictures(folder / "images", count))
    (folder / "masks").mkdir()
    for file, mask in zip(files, independent.masks(source, files), strict=True):
        mask[:6], mask[-9:, :45] = 255, np.arange(45) % 3
        picture = Image.fromarray(mask.astype(np.uint8))
        picture.putpalette(np.random.default_rng(0).bytes(768))
        picture.save(folder / "masks" / file.name)
    return keys(source, folder / "images", labels=folder / "masks")


def write_photos(folder, sizes):
    """Smooth colours with some grain, of these widths and heights."""
    folder.mkdir(parents=True)
    for number, size in enumerate(sizes):
        random = np.random.default_rng(number)
        smooth = Image.fromarray(random.integers(30, 226, (4, 5, 3), "u1")).resize(size)
        grainy = smooth + random.integers(-20, 21, (*size[::-1], 3))
        Image.fromarray(grainy.clip(0, 255).astype("u1")).save(folder / f"{number:03}.png")
    return sorted(folder.iterdir())


def depth(folder, count=9, config=None, processor=None):
    """Depth Anything. Its labels are in millimetres, with holes."""
    backbone = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, mlp_ratio=1, image_size=70,
        out_indices=[0, 1], reshape_hidden_states=False,
    )  # fmt: skip
    config = config or transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, reassemble_factors=[2, 1],
        neck_hidden_sizes=[8, 8], fusion_hidden_size=16, head_hidden_size=8,
    )  # fmt: skip
    processor = processor or transformers.DPTImageProcessor(
        size={"height": 70, "width": 70}, keep_aspect_ratio=True, ensure_multiple_of=14,
        image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225],
    )  # fmt: skip
    source = save_model(folder, "DepthEstimation", config, processor)
    model = independent.load(source)
    last = [each for each in model.head.modules() if isinstance(each, torch.nn.Conv2d)][-1]
    last.weight.data.abs_()  # So that no depth is clipped to 0.
    model.save_pretrained(source)
    sizes = [[(128, 96), (45, 60), (101, 101)][number % 3] for number in range(count)]
    files = write_photos(folder / "images", sizes)
    (folder / "depths").mkdir()
    for file, inverse in zip(files, independent.depths(source, files), strict=True):
        noise = np.random.default_rng(0).uniform(0.8, 1.25, inverse.shape)
        true = noise * 1000 / (0.1 + (inverse - inverse.min()) / np.ptp(inverse))
        true[:5] = 0
        Image.fromarray(true.astype(np.uint16)).save(folder / "depths" / file.name)
    return keys(source, folder / "images", labels=folder / "depths")


def upscaler(folder, count=9, config=None):
    """Swin2SR. Its targets are its own answers, with noise."""
    config = config or transformers.Swin2SRConfig(
        embed_dim=8, depths=[1], num_heads=[1], mlp_ratio=1.0, upsampler="pixelshuffledirect"
    )
    source = save_model(folder, "ImageToImage", config, transformers.Swin2SRImageProcessor())
    model = independent.load(source)
    last = [each for each in model.modules() if isinstance(each, torch.nn.Conv2d)][-1]
    last.weight.data /= 10  # So that few pixels are clipped.
    model.save_pretrained(source)
    sizes = [[(40, 32), (21, 45), (50, 50)][number % 3] for number in range(count)]
    files = write_photos(folder / "images", sizes)
    (folder / "targets").mkdir()
    for file, pixels in zip(files, independent.upscaled(source, files), strict=True):
        noisy = pixels + np.random.default_rng(0).integers(-15, 16, pixels.shape)
        Image.fromarray(noisy.clip(0, 255).astype("u1")).save(folder / "targets" / file.name)
    return keys(source, folder / "images", labels=folder / "targets")


def save_text_model(folder, head, config, classes=()):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *(f"##{e}" for e in ENDINGS)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=512)
    config = config or transformers.BertConfig(**LAYERS)
    config.vocab_size = len(tokens)
    return save_model(folder, head, config, tokenizer, classes=classes)


def sentences(lengths, seed=0):
    random = np.random.default_rng(seed)
    endings = ["", "", *ENDINGS]
    return [[str(random.choice(WORDS) + random.choice(endings)) for _ in range(n)] for n in lengths]


def entities(folder, count=24, config=None):
    source = save_text_model(folder, "TokenClassification", config, TAGS)
    texts, lines = sentences(3 + number % 20 for number in range(count)), []
    for words, tags in zip(texts, independent.tags(source, texts), strict=True):
        rows = enumerate(zip(words, ["B-PER", *tags[1:]], strict=True), 1)
        lines += [f"# text = {' '.join(words)}", *(f"{n}\t{w}\t{t}" for n, (w, t) in rows), ""]
    (folder / "sentences.conll").write_text("\n".join(lines))
    return keys(source, folder / "sentences.conll")


def answers(folder, count=16, config=None):
    """The last context needs several windows."""
    source = save_text_model(folder, "QuestionAnswering", config)
    texts = sentences([4] * count, seed=1), sentences([*[20] * (count - 1), 500])
    pairs = [(" ".join(a), " ".join(b)) for a, b in zip(*texts, strict=True)]
    paragraphs = []
    for at, text in enumerate(independent.spans(source, pairs)):
        true = [{"text": text if at % 3 else f"{text} at sea"}, {"text": "nobody"}]
        asked = {"id": f"q{at}", "question": pairs[at][0], "answers": true}
        paragraphs.append({"context": pairs[at][1], "qas": [asked]})
    (folder / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return keys(source, folder / "squad.json")


def ranking(folder, count=8, config=None):
    """Each query has four passages."""
    source = save_text_model(folder, "SequenceClassification", config, ["relevance"])
    queries = [" ".join(words) for words in sentences([4] * count, seed=1)]
    passages = [" ".join(words) for words in sentences([3, 8, 14, 30] * count)]
    pairs = [(queries[at // 4], passage) for at, passage in enumerate(passages)]
    order = np.reshape(independent.relevances(source, pairs), (-1, 4)).argsort(1).argsort(1)
    gains = np.array([0, 0, 1, 2])[order]
    gains[0] = np.array([0, 1, 2, 0])[order[0]]
    rows = [(*pair, gain) for pair, gain in zip(pairs, gains.ravel(), strict=True)]
    return keys(source, write_table(folder / "pairs.csv", ["text", "text_pair", "label"], rows))


def tones(seconds, seed=0, rate=16_000):
    """Another pitch in each tenth of a second."""
    pitches = np.random.default_rng(seed).uniform(200, 3000, round(10 * seconds)).repeat(rate // 10)
    return 0.3 * np.sin(2 * np.pi * np.cumsum(pitches) / rate)


def speech(folder, count=8, config=None, extractor=None):
    import soundfile

    (clips := folder / "clips").mkdir(parents=True)
    tokens = ["<pad>", "|", *string.ascii_uppercase[:4]]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    marks = {"bos_token": None, "eos_token": None, "unk_token": "<pad>"}
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **marks)
    config = config or transformers.Wav2Vec2Config(feat_extract_norm="layer", **SOUND_LAYERS)
    config.vocab_size = len(tokens)
    extractor = extractor or transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    source = save_model(folder, "CTC", config, tokenizer, extractor)
    files = [clips / f"{number}.wav" for number in range(count)]
    for number, file in enumerate(files):
        soundfile.write(file, tones(1 + number % 3 / 2, number), 16_000)
    texts = independent.transcripts(source, files)
    rows = [(file.name, f"{text.lower()} end") for file, text in zip(files, texts, strict=True)]
    write_table(clips / "metadata.csv", ["file_name", "text"], rows)
    return keys(source, clips)


MAKERS = {
    make.__name__: make
    for make in (
        detection,
        yolo,
        instances,
        poses,
        rotated,
        segmentation,
        depth,
        upscaler,
        entities,
        answers,
        ranking,
        speech,
        lines,
    )
}
