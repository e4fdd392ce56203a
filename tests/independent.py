"""Each task's scores with no code of trtforge: transformers' processing and the field's scorer."""

import csv
import json
import operator
import re
import statistics
import string
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image


def load(source):
    config = transformers.AutoConfig.from_pretrained(source)
    return getattr(transformers, config.architectures[0]).from_pretrained(source).eval()


def table(file):
    with Path(file).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@torch.no_grad()
def _images(source, files, step, **options):
    model, processor = load(source), transformers.AutoImageProcessor.from_pretrained(source)
    post_process, found = getattr(processor, f"post_process_{step}"), []
    for file in files:
        picture = Image.open(file).convert("RGB")
        result = model(**processor(picture, return_tensors="pt"))
        found += post_process(result, target_sizes=[picture.size[::-1]], **options)
    return found


def boxes(source, files):
    """For each image, rows of four corners, a score and a class. No box leaves its image."""
    rows = []
    found = _images(source, files, "object_detection", threshold=0.001)
    for file, each in zip(files, found, strict=True):
        corners = each["boxes"].numpy().clip(0, Image.open(file).size * 2)
        rows.append(np.column_stack([corners, each["scores"], each["labels"]]))
    return rows


def coco_scores(labels, rows, category_of):
    from faster_coco_eval import COCO, COCOeval_faster

    truth = COCO(str(labels))
    found = [
        {
            "image_id": image["id"],
            "category_id": category_of(int(number)),
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
        }
        for image, own in zip(truth.dataset["images"], rows, strict=True)
        for left, top, right, bottom, score, number in own.tolist()
    ]
    judge = COCOeval_faster(truth, truth.loadRes(found), "bbox")
    judge.run()
    return {"map": judge.stats[0], "map50": judge.stats[1]}


def detection(source, data, labels):
    coco = json.loads(Path(labels).read_text())
    ids = {each["name"]: each["id"] for each in coco["categories"]}
    names = transformers.AutoConfig.from_pretrained(source).id2label
    rows = boxes(source, [Path(data, image["file_name"]) for image in coco["images"]])
    return coco_scores(labels, rows, lambda number: ids.get(names[number], -1))


def masks(source, files):
    return [mask.numpy() for mask in _images(source, files, "semantic_segmentation")]


def segmentation(source, data, labels):
    from sklearn.metrics import jaccard_score

    files = sorted(Path(data).iterdir())
    found = np.concatenate([mask.ravel() for mask in masks(source, files)])
    true = np.concatenate([np.ravel(Image.open(Path(labels, f"{f.stem}.png"))) for f in files])
    return {"miou": jaccard_score(true[true != 255], found[true != 255], average="macro")}


def depths(source, files):
    return [each["predicted_depth"].numpy() for each in _images(source, files, "depth_estimation")]


def depth(source, data, labels):
    """Inverse depth is fitted to each label by least squares, as in the paper on MiDaS."""
    files, found = sorted(Path(data).iterdir()), []
    for file, inverse in zip(files, depths(source, files), strict=True):
        true = np.asarray(Image.open(Path(labels, file.name)), float)
        inverse, true = inverse[true > 0].astype(float), true[true > 0]
        ours = np.minimum(
            1 / abs(np.polyval(np.polyfit(inverse, 1 / true, 1), inverse)), true.max()
        )
        ratios = np.maximum(ours / true, true / ours)
        found.append([np.mean(abs(ours - true) / true), np.mean(ratios < 1.25)])
    return dict(zip(("abs_rel", "delta1"), np.mean(found, 0), strict=True))


@torch.no_grad()
def upscaled(source, files):
    model, processor, found = (
        load(source),
        transformers.AutoImageProcessor.from_pretrained(source),
        [],
    )
    for image in map(Image.open, files):
        output = model(**processor(image, return_tensors="pt")).reconstruction[0].clamp(0, 1)
        width, height = (side * model.config.upscale for side in image.size)
        found.append((output[:, :height, :width].permute(1, 2, 0) * 255).round().byte().numpy())
    return found


def upscaler(source, data, labels):
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    files = sorted(Path(data).iterdir())
    targets = (np.asarray(Image.open(Path(labels, file.name))) for file in files)
    pairs = list(zip(targets, upscaled(source, files), strict=True))
    return {
        "ssim": np.mean([structural_similarity(*pair, channel_axis=2) for pair in pairs]),
        "psnr": np.mean([peak_signal_noise_ratio(*pair) for pair in pairs]),
    }


@torch.no_grad()
def tags(source, sentences):
    model, tokenizer, found = load(source), transformers.AutoTokenizer.from_pretrained(source), []
    for words in sentences:
        tokens = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = model(**tokens).logits[0].argmax(1).tolist()
        firsts = (tokens.word_to_tokens(number) for number in range(len(words)))
        found.append([model.config.id2label[best[at.start]] if at else "O" for at in firsts])
    return found


def entities(source, data):
    """The columns are a number, the word and its tag, as in Universal NER."""
    from seqeval.metrics import f1_score

    blocks = Path(data).read_text("utf-8").strip().split("\n\n")
    rows = [[line.split("\t") for line in b.split("\n") if line[0] != "#"] for b in blocks]
    words, true = ([[row[at] for row in sentence] for sentence in rows] for at in (1, 2))
    return {"f1": f1_score(true, tags(source, words))}


@torch.no_grad()
def spans(source, pairs):
    model, tokenizer, found = load(source), transformers.AutoTokenizer.from_pretrained(source), []
    options = {"max_length": 384, "stride": 128, "truncation": "only_second", "padding": True}
    options |= {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    for question, context in pairs:
        tokens = tokenizer(question.strip(), context, return_tensors="pt", **options)
        offsets, _ = tokens.pop("offset_mapping").tolist(), tokens.pop("overflow_to_sample_mapping")
        result, candidates = model(**tokens), []
        for row, places in enumerate(offsets):
            starts, ends = result.start_logits[row].tolist(), result.end_logits[row].tolist()
            inside = [at for at, text in enumerate(tokens.sequence_ids(row)) if text == 1]
            candidates += [
                (starts[a] + ends[b], context[places[a][0] : places[b][1]])
                for number, a in enumerate(inside)
                for b in inside[number : number + 30]
            ]
        found.append(max(candidates)[1])
    return found


def squad_words(text):
    """By SQuAD's rules: no case, no ASCII punctuation and no articles."""
    bare = "".join(each for each in text.lower() if each not in string.punctuation)
    return " ".join(re.split(r"\b(?:an?|the)\b", bare)).split()


def squad_f1(true, found):
    hits = sum(min(true.count(word), found.count(word)) for word in set(true))
    return statistics.harmonic_mean([hits / len(true), hits / len(found)]) if hits else 0


def answers(source, data):
    articles = json.loads(Path(data).read_text("utf-8"))["data"]
    asked = [(q, p["context"]) for each in articles for p in each["paragraphs"] for q in p["qas"]]
    found = spans(source, [(q["question"], context) for q, context in asked])
    pairs = [
        ([squad_words(each["text"]) for each in q["answers"]], squad_words(text))
        for (q, _), text in zip(asked, found, strict=True)
    ]
    return {
        name: np.mean([max(score(each, text) for each in true) for true, text in pairs])
        for name, score in (("f1", squad_f1), ("exact_match", operator.eq))
    }


@torch.no_grad()
def relevances(source, pairs):
    model, tokenizer = load(source), transformers.AutoTokenizer.from_pretrained(source)
    tokens = (tokenizer(*pair, truncation=True, return_tensors="pt") for pair in pairs)
    return [model(**each).logits.item() for each in tokens]


def ranking(source, data):
    from sklearn.metrics import ndcg_score

    rows, groups = table(data), defaultdict(list)
    found = relevances(source, [(row["text"], row["text_pair"]) for row in rows])
    for row, score in zip(rows, found, strict=True):
        groups[row["text"]].append((score, float(row["label"])))
    ordered = [np.array(sorted(group, reverse=True)).T for group in groups.values()]
    return {
        "ndcg": np.mean([ndcg_score([gains], [scores], k=10) for scores, gains in ordered]),
        "mrr": np.mean([1 / (1 + np.argmax(gains > 0)) for _, gains in ordered]),
    }


@torch.no_grad()
def transcripts(source, files):
    import soundfile

    model, tokenizer, found = load(source), transformers.AutoTokenizer.from_pretrained(source), []
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    for wave, rate in map(soundfile.read, files):
        logits = model(**extractor(wave, sampling_rate=rate, return_tensors="pt")).logits
        found.append(tokenizer.decode(logits[0].argmax(1)))
    return found


def speech(source, data):
    import jiwer

    rows = table(Path(data, "metadata.csv"))
    found = transcripts(source, [Path(data, row["file_name"]) for row in rows])
    return {"wer": jiwer.wer([r["text"].lower() for r in rows], [text.lower() for text in found])}
