"""The tasks, a module each. The task `a-b` is the class `TASK` of the module `a_b`."""

import importlib
import pkgutil
from typing import Any

MODULES = {
    module.name.replace("_", "-"): f"{__name__}.{module.name}"
    for module in pkgutil.iter_modules(__path__)
}


def task_class(name: str | None) -> Any:
    """A subclass of `trtforge.items.task.Task`."""
    return importlib.import_module(MODULES[name or "other"]).TASK
