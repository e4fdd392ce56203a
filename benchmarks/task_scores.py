"""The reference's scores beside those of a script that uses none of trtforge.

    python benchmarks/task_scores.py FOLDER NAME SOURCE DATA [LABELS]

NAME is detection, segmentation, entities, answers, ranking or speech. The project in FOLDER sets
only `source`, `data` and `labels`, and goes from `trtforge init` to a bundle at fp16.
"""

import sys
from pathlib import Path

from common import new_dvc_project

import independent  # isort: skip - `common` puts it on the path

NEAR = 0.005


def main(folder: str, name: str, source: str, *data: str) -> int:
    paths = [str(Path(each).resolve()) for each in data]
    model = {"source": f"hf:{source}", **dict(zip(("data", "labels"), paths, strict=False))}
    settings = {"models": {name: model}, "batch_sizes": [1], "package": {"allow_emulated": True}}
    project = new_dvc_project(Path(folder).resolve(), **settings)
    done = project.command("trtforge", "run")
    print(done.stdout)
    ours, gaps = project.rows()["fp16", 1]["scores"], []
    for key, value in getattr(independent, name)(source, *paths).items():
        print(f"{key}: the reference has {ours[key]['reference']:.4f}, and the script {value:.4f}.")
        gaps.append(abs(ours[key]["reference"] - value))
    return done.returncode or int(max(gaps) > NEAR)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
