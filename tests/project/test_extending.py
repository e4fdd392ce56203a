"""The task, the source and the driver in docs/extending.md, added as that page says."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from projects import ROOT, new_dvc_project

import trtforge

ADDITION = re.compile(
    r"is\s+`(?P<module>[\w/]+\.py)`, and `[A-Z]+` in\s+`(?P<registry>[\w/]+\.py)` gets\s+"
    r"`(?P<line>.+?)`\.\s+```python\n(?P<code>.+?)```",
    re.DOTALL,
)
SERVE = """import sys, trtforge
print(trtforge.Predictor.load("models/package/bundles/net_batch_2", device="cpu")(sys.argv[1:]))"""


@pytest.mark.slow
def test_a_new_task_source_and_driver_reach_a_bundle(tmp_path):
    library = shutil.copytree(Path(trtforge.__file__).parent, tmp_path / "site/trtforge")
    additions = list(ADDITION.finditer((ROOT / "docs/extending.md").read_text()))
    assert len(additions) == 3
    for each in additions:
        (library / each["module"]).write_text(each["code"])
        registry = library / each["registry"]
        registry.write_text(
            registry.read_text().replace("    {\n", f"    {{\n{each['line']},\n", 1)
        )

    project = new_dvc_project(
        tmp_path / "project", batch_sizes=[2], package={"allow_emulated": True}
    )
    project.model(
        source="data/kernel.npy", data="data/images", preprocess={"mean": [0], "std": [1]}
    )
    kernel = np.zeros((3, 3, 3, 3), "f")
    kernel[range(3), range(3), 1, 0] = 1  # Each run moves the image one pixel to the right.
    np.save(project.folder / "data/kernel.npy", kernel)
    (project.folder / "data/images").mkdir()
    for row in range(10):
        pixels = np.zeros((16, 16, 3), np.uint8)
        pixels[row, 5, 0] = 200
        Image.fromarray(pixels).save(project.folder / f"data/images/{row}.png")
    site = {"PYTHONPATH": str(library.parent)}
    project.fast(**site)

    row = project.rows()["fp16", 2]
    assert (row["status"], row["driver"], row["scores"]["hits"]["value"]) == ("passed", "repeat", 1)
    served = project.command(sys.executable, "-c", SERVE, "data/images/2.png", **site)
    assert served.stdout == f"[{2 * 16 + 5 + 3}]\n"
