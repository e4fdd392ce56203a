"""Every task through `trtforge run` at fp16, in one project of small seeded models.

    python benchmarks/tasks.py FOLDER [NAME...]

It needs no network, and its data is model-labelled. With a GPU, each row is checked on its engine.
"""

import sys
from pathlib import Path

from common import new_dvc_project
from yolov8 import yolov8

from tiny_tasks import MAKERS  # isort: skip - `common` puts it on the path


def main(folder: str, *names: str) -> int:
    project = new_dvc_project(Path(folder).resolve(), package={"allow_emulated": True})
    makers = MAKERS | {"yolov8": yolov8}
    models = {name: makers[name](project.folder / "data" / name) for name in names or makers}
    done = project.configure(models=models, batch_sizes=[2]).command("trtforge", "run")
    print(done.stdout[-4000:] if done.returncode else "Every model has a bundle.")
    if (project.folder / "reports/results.json").exists():
        for row in project.results()["results"]:
            scores = (f"{n} {s['value']} of {s['reference']}" for n, s in row["scores"].items())
            error = row["accuracy"] and row["accuracy"]["relative_error"]
            print(f"{row['model']}: {row['status']} on {row['gpu'] or row['validated_on']};")
            print(f"  {', '.join(scores)}; error {error}. {row['reason'] or ''}")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
