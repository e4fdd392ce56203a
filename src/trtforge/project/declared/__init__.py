"""Every stage, declared once. dvc.yaml, the keys, the folders and `trtforge run` follow from it."""

from trtforge.project.declared import engines, libraries, models, release
from trtforge.project.stage import Stage

Pipeline = dict[str, Stage]
"""The stages by name, each after those that it reads."""

PIPELINE: Pipeline = {
    stage.name: stage
    for module in (models, engines, libraries, release)
    for stage in vars(module).values()
    if isinstance(stage, Stage) and stage.key.__module__ == module.__name__
}
