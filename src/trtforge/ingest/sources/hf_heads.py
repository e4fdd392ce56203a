"""Which task a model of transformers has, by the name of its class."""

import re
from collections.abc import Sequence
from typing import Any

import transformers

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, listed

OWN_CODE = "Wrap it in a function of your own, and set `source: module:function`."
GENERATES = re.compile("LMHead|ForCausalLM|ForConditionalGeneration")


def find_head(name: str, config: Any) -> tuple[str | None, Sequence[str]]:
    """Return the task, and the outputs to export. A model that generates has neither."""
    architecture = (config.architectures or ["Model"])[0]
    known = getattr(transformers, architecture, None)
    if known.can_generate() if known else GENERATES.search(architecture):
        return None, ()
    heads = {
        end: (task, outputs)
        for task in tasks.TASKS
        for end, outputs in tasks.task_class(task).heads.items()
    }
    ends = sorted((end for end in heads if architecture.endswith(end)), key=len)
    if not ends or (
        ends[-1] == "Model" and (config.is_encoder_decoder or "LMHead" in architecture)
    ):
        raise TrtforgeError(
            f"{name} is a {architecture}, and `hf:` takes models that generate, and the heads "
            f"{listed(sorted(heads), 40)}.",
            OWN_CODE,
        )
    return heads[ends[-1]]
