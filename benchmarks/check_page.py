"""A run's report.html, in Chromium, against its results.json.

    python benchmarks/check_page.py REPORTS_FOLDER [PICTURE]

It checks the verdict, every card and every row of each model's table, and exits with 1 on a
mismatch or an error in the browser's console. It reads the JSON without trtforge, so that the two
cannot share a mistake. If all is well, it saves the top of the page as the PNG file PICTURE.
"""

import argparse
import io
import json
import re
import shutil
import sys
from decimal import Decimal
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

WIDTH, MOST_BYTES = 1480, 300_000
NUMBER = re.compile(r"(?<![\w.-])[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?")
CARDS = """cards => cards.map(card => ({
    ...card.dataset,
    answer: card.querySelector(".answer").textContent,
    best: card.matches(".best"),
    text: card.textContent,
    linked: [...document.getElementById(card.querySelector("a").hash.slice(1)).cells]
        .slice(0, 2).map(cell => cell.textContent),
    facts: Object.fromEntries([...card.querySelectorAll(".fact")].map(fact => [
        fact.classList[1], `${fact.querySelector("b").textContent} ${fact.lastChild.textContent}`,
    ])),
}))"""
ROWS = """table => [...table.tBodies[0].rows].map(row => Object.fromEntries(
    [...row.cells].map((cell, at) => [table.tHead.rows[0].cells[at].textContent, cell.textContent])
))"""


def get(record, *keys):
    """The value at a path of keys, or None where the path ends early."""
    for key in keys:
        record = (record or {}).get(key)
    return record


def times(factor, value):
    return None if value is None else factor * value


def rounds_to(value, shown):
    """Whether a figure is the value, to the digits that it has."""
    figure = Decimal(shown.replace(",", ""))
    return abs(value - float(figure)) <= 0.5001 * 10 ** figure.as_tuple().exponent


class Check:
    """Collects what the page says and the results do not."""

    def __init__(self, tab, results):
        self.tab, self.results, self.problems, self.count = tab, results, [], 0
        self.groups = {}
        for row in results["results"]:
            self.groups.setdefault((row["model"], row["batch"]), []).append(row)
        self.chosen = {
            key: next((row for row in rows if row["recommended"]), None)
            for key, rows in self.groups.items()
        }

    def run(self):
        self.verdict()
        cards = self.tab.locator(".card").evaluate_all(CARDS)
        self.same("the cards", [(c["model"], int(c["batch"])) for c in cards], list(self.groups))
        for card, key in zip(cards, self.groups, strict=False):
            self.card(card, *key)
        for model in self.results["models"]:
            self.model(model)
            self.table(model)
        return self.problems

    def same(self, what, shown, expected):
        self.count += 1
        if shown != expected:
            self.problems.append(f"{what}: the page has {shown!r}, and not {expected!r}.")

    def holds(self, what, text, part):
        self.same(what, part if part in text else text, part)

    def figures(self, what, text, values):
        """A text's first numbers must be these values. With no values, it must be empty."""
        values = [value for value in values if value is not None]
        shown = NUMBER.findall(text.replace("95% interval", ""))[: len(values)]
        agrees = len(shown) == len(values) and all(map(rounds_to, values, shown))
        self.same(what, values if agrees and bool(text) == bool(values) else text, values)

    def is_packaged(self, row):
        is_proven = row["validated_on"] == "engine" or self.results.get("allow_emulated", False)
        return all(self.chosen.values()) and is_proven

    def library(self, model, batch):
        speeds = get(self.results["models"][model], "library", "speeds") or []
        return next((speed for speed in speeds if speed["batch"] == batch), None)

    def speedup(self, row):
        theirs = get(self.library(row["model"], row["batch"]), "items_per_second")
        return times(1 / theirs, get(row, "item_rate", "items_per_second")) if theirs else None

    def verdict(self):
        title, header = (self.tab.locator(name).text_content() for name in ("h1", "header"))
        is_open = all(self.chosen.values())
        count = sum(self.is_packaged(row) for row in self.chosen.values() if row)
        self.same("the gate", self.results["gate"], "passed" if is_open else "closed")
        self.holds("the verdict", title, "gate passed" if is_open else "gate is closed")
        self.holds("the verdict", title, f": {count} bundle" if count else "nothing is packaged")
        self.holds("the machine", header, get(self.results, "machine", "gpu", "name") or "No eng")
        if date := self.results.get("timed_at"):
            self.holds("the date", header, f"{date[:10]} at {date[11:16]}")

    def model(self, model):
        summary = self.results["models"][model]
        section = self.tab.locator(f"nav section:has([data-model='{model}'])").text_content()
        self.holds(f"{model}'s source", section, get(summary, "source", "name") or "")
        fault = get(summary, "parity", "fault")
        items = get(summary, "parity", "answers") or get(summary, "parity", "items")
        said = fault or (f"on {items:,} raw item" if items else "not compared")
        self.holds(f"{model}'s library", section, said)

    def card(self, card, model, batch):
        where, row = f"{model}'s card at batch {batch}", self.chosen[model, batch]
        self.same(where, card["answer"], row["headline"] if row else "no engine")
        if not row:
            self.same(where, card["facts"], {})
            return
        self.same(f"{where}, link", card["linked"], [row["precision"], str(batch)])
        self.same(f"{where}, bundle", "/bundles/" in card["text"], self.is_packaged(row))
        if sum(name == model for name, _ in self.groups) > 1:
            best = get(self.results["models"][model], "serving", "batch")
            self.same(f"{where}, best", card["best"], best == batch)
        facts, library = card["facts"], self.library(model, batch)
        ours, median = get(row, "item_rate", "items_per_second"), get(row, "latency_ms", "median")
        rates = [self.speedup(row), ours, get(library, "items_per_second")] if ours else []
        self.figures(f"{where}, rate", facts.get("rate", ""), rates)
        if median:
            self.figures(f"{where}, time", facts["time"], [median, *self.rival_time(row, median)])
        else:
            self.holds(f"{where}, time", facts["time"], "Not timed")
        self.figures(f"{where}, accuracy", facts["accuracy"], accuracy_figures(row))

    def rival_time(self, row, median):
        """Eager PyTorch's time or else the best at 32 bits, and its ratio to the row's."""
        key, wide = (row["model"], row["batch"]), ("fp32", "tf32")
        passed = [r for r in self.groups[key] if r["status"] == "passed" and r["latency_ms"]]
        bases = [r["latency_ms"]["median"] for r in passed if r["precision"] in wide]
        base = min(bases) if bases and row["precision"] not in wide else None
        rival = get(self.library(*key), "eager_ms") or base
        return [rival, times(1 / median, rival)]

    def table(self, model):
        expected = {}
        for batch in (batch for name, batch in self.groups if name == model):
            for row in self.groups[model, batch]:
                expected[row["precision"], batch] = self.cells(row)
            if speed := self.library(model, batch):
                expected[f"PyTorch {speed['precision']}", batch] = {
                    "Items/s": [speed["items_per_second"]],
                    time_heading(self.groups[model, batch][0]): [speed["eager_ms"]],
                }
            for run in self.results["baselines"]:
                if (run["model"], run["batch"]) == (model, batch) and run["end_to_end_ms"]:
                    expected["ONNX Runtime", batch] = host_cells(run)
        lines = self.tab.locator(f"[id='model:{model}'] ~ .scroll table").first.evaluate(ROWS)
        shown = {(line["Precision"], int(line["Batch"])): line for line in lines}
        self.same(f"{model}'s rows", list(shown), list(expected))
        for key in expected.keys() & shown.keys():
            for heading, value in expected[key].items():
                compare = self.same if isinstance(value, str) else self.figures
                where = f"{model} {key[0]} at batch {key[1]}, {heading}"
                compare(where, shown[key].get(heading, ""), value)

    def cells(self, row):
        accuracy, load = row["accuracy"], row.get("load_test")
        verdict = "refused" if row["refused"] and row["status"] == "passed" else row["status"]
        cells = host_cells(row) | {
            "Status": f"{verdict} *" if row["recommended"] else verdict,
            "Checked on": row["validated_on"] or "",
            "Top-1": [get(accuracy, "top1", "actual"), get(accuracy, "top1", "change")],
            "Metric": [get(accuracy, "metric")],
            "Wrong under load": [get(load, "wrong"), get(load, "runs")],
            "Items/s": [get(row, "item_rate", "items_per_second")],
            "vs library": [self.speedup(row)],
            time_heading(row): [get(row, "latency_ms", "median")],
            "MiB": [times(2**-20, row["engine_bytes"])],
        }
        for heading, key, factor in (
            ("Error", "relative_error", 1),
            ("Agreement", "agreement", 100),
        ):
            if get(accuracy, key) is not None:
                cells[heading] = [factor * accuracy[key]]
        for name, score in task_scores(row).items():
            value = score["value"]
            if not score["is_agreement"]:
                cells[name] = [] if value is None else [value, value - score["reference"]]
            elif score["lower_is_better"]:
                cells[f"Disagreement by {name}"] = [value]
            else:
                cells[f"Agreement by {name}"] = [times(100, value)]
        return cells


def time_heading(row):
    return "GPU ms" if row["driver"] == "single" else "Whole ms"


def host_cells(run):
    return {
        "End-to-end ms": [get(run, "end_to_end_ms", "median")],
        "Samples/s": [run["samples_per_second"]],
    }


def task_scores(row):
    return {name: s for name, s in row["scores"].items() if name not in ("top1", "top5", "metric")}


def accuracy_figures(row):
    """The numbers with which a card says what accuracy was lost."""
    accuracy = row["accuracy"]
    if top1 := accuracy["top1"]:
        return [top1["change"], top1["reference"], top1["actual"], *top1["interval"]]
    if score := next(iter(task_scores(row).values()), None):
        if score["is_agreement"]:
            return [score["value"] * (1 if score["lower_is_better"] else 100)]
        return [score["value"] - score["reference"], score["reference"], score["value"]]
    if (metric := accuracy["metric"]) is not None:
        return [metric - accuracy["reference_metric"], accuracy["reference_metric"], metric]
    if accuracy["agreement"] is not None:
        return [100 * accuracy["agreement"]]
    if accuracy["relative_error"] is not None:
        return [accuracy["relative_error"]]
    return [100 * min(each["strict_agreement"] for each in accuracy["outputs"].values())]


def save_picture(tab, file):
    """Save the page down to the end of its first table, in 256 colours."""
    table = tab.locator("table").first.bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDTH, "height": table["y"] + table["height"] + 6}
    image = Image.open(io.BytesIO(tab.screenshot(full_page=True, clip=clip))).convert("RGB")
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(packed := io.BytesIO(), "PNG", optimize=True)
    if packed.tell() > MOST_BYTES:
        sys.exit(f"The picture has {packed.tell():,} bytes. Use a run with fewer cells.")
    file.write_bytes(packed.getvalue())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reports", type=Path)
    parser.add_argument("picture", type=Path, nargs="?")
    given = parser.parse_args()
    for name in ("results.json", "report.html"):
        if not (given.reports / name).is_file():
            parser.error(f"{given.reports} has no {name}. Name a project's reports folder.")
    results, errors = json.loads((given.reports / "results.json").read_bytes()), []
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        size = {"width": WIDTH, "height": 900}
        tab = chromium.new_context(offline=True, viewport=size, device_scale_factor=1.5).new_page()
        tab.on("console", lambda said: said.type == "error" and errors.append(said.text))
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.goto((given.reports / "report.html").resolve().as_uri())
        check = Check(tab, results)
        if problems := check.run() + [f"The console says: {error}" for error in errors]:
            sys.exit("\n".join(problems))
        if given.picture:
            save_picture(tab, given.picture)
    print(f"The page agrees with results.json in all {check.count} checks.")


if __name__ == "__main__":
    main()
