"""Whether the examples' pretrained models answer as their libraries do, and what that check costs.

    python benchmarks/parity_cost.py FOLDER [NAME...]

Each goes from `trtforge init` to a bundle at fp16 and batch 1 and 8, on unlabelled data that this
script makes: sentences of the manual, those read out by espeak-ng, and `sample:photos`. The target
is that the stage `parity` adds under 15% to the seconds of all the other stages.
"""

import re
import subprocess
import sys
from pathlib import Path

from common import Project, command

from projects import ROOT  # isort: skip - `common` puts it on the path
from task_projects import EXAMPLES  # isort: skip
from tiny_tasks import write_table  # isort: skip

TARGET = 0.15
SAMPLES = {"detection": 12, "speech": 12, "resnet50": 250, "vit": 250}
MANUAL = "\n".join(file.read_text() for file in sorted((ROOT / "docs").glob("*.md")))
SENTENCES = re.findall(r"(?<=\. )[A-Z][\w ,':;-]{40,200}\.", MANUAL)[:200]


def data_for(name: str, folder: Path) -> str:
    if name == "speech":
        for number, text in enumerate(SENTENCES[: SAMPLES[name]]):
            subprocess.run(["espeak-ng", "-w", folder / f"{number}.wav", text], check=True)
        return str(folder)
    if name in SAMPLES:
        return "sample:photos"
    headings, rows = ["text"], [[text] for text in SENTENCES]
    if name == "answers":
        headings = ["question", "context"]
        rows = [["What is it?", " ".join(SENTENCES[at : at + 4])] for at in range(100)]
    elif name == "ranking":
        headings = ["text", "text_pair"]
        rows = [[SENTENCES[at // 5], text] for at, text in enumerate(reversed(SENTENCES))]
    elif name == "entities":
        lines = ("".join(f"{word}\tO\n" for word in text.split()) for text in SENTENCES)
        (folder / "sentences.conll").write_text("\n".join(lines))
        return str(folder / "sentences.conll")
    return str(write_table(folder / "texts.csv", headings, rows))


def measure(name: str, folder: Path) -> bool:
    command("trtforge", "init", folder)
    settings = {"batch_sizes": [1, 8], "benchmark": {}, "package": {"allow_emulated": True}}
    project = Project(folder, dataset={"evaluation_samples": SAMPLES.get(name)}, **settings)
    keys = {key: value for key, value in EXAMPLES[name].items() if key in ("source", "shapes")}
    printed = project.model(**keys, data=data_for(name, folder / "data"), labels="none").command(
        "trtforge", "run"
    )
    seconds = {s: float(t) for s, t in re.findall(r"\] (\S+) took ([\d.]+) s", printed.stdout)}
    if "report" not in seconds:
        print(name, printed.stdout[-2000:], flush=True)
        return False
    own, found = seconds.pop("parity@net"), project.results()["models"]["net"]["parity"]
    others, verdict = sum(seconds.values()), found["fault"] or found["unchecked"] or "same"
    print(
        f"{name}: {verdict}, {found['items']} inputs, {found['answers']} answers, "
        f"{own:.1f} s beside {others:.0f} s, {own / others:.1%}",
        flush=True,
    )
    return verdict == "same" and own / others < TARGET


if __name__ == "__main__":
    on_hub = [n for n, keys in EXAMPLES.items() if re.match("hf:(?!data/)", keys["source"])]
    home = Path(sys.argv[1]).resolve()
    sys.exit(not all([measure(name, home / name) for name in sys.argv[2:] or on_hub]))  # noqa: C419
