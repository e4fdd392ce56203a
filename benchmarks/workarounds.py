"""SegFormer-B0 with seeded weights, in fp16 at batch 8, which TensorRT-RTX 1.6 miscomputes.

    python benchmarks/workarounds.py FOLDER PHOTOS

It runs twice: as it is, and with the rewrites for known faults turned off, so that validation has
to search for a workaround. Both must pass. The target for the search is under 120 s.
"""

import sys
import time
from pathlib import Path

import torch
import transformers
from common import new_dvc_project

TARGET_S = 120
TURN_OFF = (
    "from trtforge.compiler.precision import known_faults\nknown_faults.KNOWN_FAULTS.clear()\n"
)


def run(project, title: str) -> float:
    """Prints the row, and returns the seconds from the start of a search to the verdict."""
    started, seconds = None, 0.0
    with project.start("trtforge", "run") as process:
        for line in process.stdout:
            if "Looking for a workaround" in line:
                started = time.monotonic()
            if started and not seconds:
                print(f"{time.monotonic() - started:6.1f} {line}", end="", flush=True)
                seconds = time.monotonic() - started if " on engine." in line else 0.0
    row = project.rows()["fp16", 8]
    print(title, row["headline"], row["status"], row["reason"], *row["notes"], sep="\n  ")
    if (row["status"], row["validated_on"]) != ("passed", "engine"):
        return float("inf")
    error, ms = row["accuracy"]["relative_error"], row["latency_ms"]["median"]
    print(f"  error {error:.1e}, {ms:.2f} ms, {row['load_test']}", flush=True)
    return seconds


def main(folder: Path, photos: Path) -> int:
    project = new_dvc_project(
        folder,
        batch_sizes=[8],
        dataset={"evaluation_samples": 10},
        benchmark={"duration_s": 0.3, "iterations": 2, "items": False},
    )
    torch.manual_seed(0)
    config = transformers.SegformerConfig(num_labels=19)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(folder / "data/net")
    transformers.SegformerImageProcessor().save_pretrained(folder / "data/net")
    project.model(source="hf:data/net", data=str(photos))
    as_it_is = run(project, "With the known rewrite:")
    script = folder / "stages/lower.py"
    script.write_text(script.read_text() + TURN_OFF)
    searching = run(project, "Without it:")
    print(f"The search took {searching:.0f} s.")
    return int(as_it_is > 0 or not 0 < searching < TARGET_S)


if __name__ == "__main__":
    sys.exit(main(*(Path(each).resolve() for each in sys.argv[1:])))
