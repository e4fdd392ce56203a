"""An adapter of peft, such as LoRA, merged into the weights of its base."""

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.ingest.sources.hub import ADAPTER_CONFIG

CLASS_NAMES = {
    "CAUSAL_LM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "FEATURE_EXTRACTION": auto.MODEL_MAPPING_NAMES,
    "QUESTION_ANS": auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer|\.modules_to_save")
# A number of labels that no other axis of a model has, so that it marks the head.
ODD_COUNT = 7919
MERGE_IT = "Merge it with peft's merge_and_unload, and give the folder that save_pretrained writes."


class Adapter:
    """A folder that peft saved: its config, its own weights, and any layers that it saved whole."""

    def __init__(self, folder: str) -> None:
        with explained(f"{folder} is an adapter, which needs peft.", "Run: pip install peft"):
            import peft
        self.folder = folder
        files = [Path(folder, f"adapter_model.{suffix}") for suffix in ("safetensors", "bin")]
        if not any(file.exists() for file in files):
            raise TrtforgeError(f"{folder} has no {files[0].name}.", "Save the adapter again.")
        with explained(f"peft cannot read the adapter {folder}.", "Save it again."):
            self.config = peft.PeftConfig.from_pretrained(folder)
            weights = peft.load_peft_weights(folder, device="cpu")
        if self.config.is_prompt_learning:
            raise TrtforgeError(
                f"{folder} holds learnt prompts, which cannot be merged into a model's weights.",
                "trtforge takes adapters that can, such as LoRA. Wrap this one in a function of "
                "your own, and set `source: module:function`.",
            )
        self.shapes = {WRAPPING.sub("", key): tensor.shape for key, tensor in weights.items()}

    def adapt_config(self, config: Any) -> None:
        """Give a config the class and the number of labels that the adapter was trained with."""
        named = (self.config.auto_mapping or {}).get("base_model_class")
        by_task = CLASS_NAMES.get(self.config.task_type, {}).get(config.model_type)
        if architecture := named or by_task:
            config.architectures = [architecture]
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        if kind is None:
            return
        marked = copy.deepcopy(config)
        marked.num_labels = ODD_COUNT
        with torch.device("meta"):
            weights = kind(marked).state_dict()
        for key, weight in weights.items():
            is_saved_head = key in self.shapes and weight.shape[:1] == (ODD_COUNT,)
            if is_saved_head and self.shapes[key][0] != config.num_labels:
                config.num_labels = self.shapes[key][0]

    def lacking(self, keys: Iterable[str]) -> list[str]:
        """Return those of a model's weights that the adapter did not save."""
        return [key for key in keys if key not in self.shapes]

    def merged_into(self, model: Any) -> Any:
        """Return the base with the adapter's changes, as an ordinary model."""
        import peft

        with explained(f"peft cannot merge {self.folder} into its base.", MERGE_IT):
            self._add_tokens(model)
            adapted = peft.PeftModel.from_pretrained(model, self.folder, torch_device="cpu")
            # Only this call says which weights found no place.
            result = adapted.load_adapter(self.folder, "default", torch_device="cpu")
            if unfit := [*result.missing_keys, *result.unexpected_keys]:
                raise TrtforgeError(
                    f"the adapter {self.folder} does not fit a {type(model).__name__}, at "
                    f"{listed(unfit, 4)}.",
                    f"Check base_model_name_or_path and task_type in its {ADAPTER_CONFIG}.",
                )
            _untie(adapted)
            return adapted.merge_and_unload()

    def _add_tokens(self, model: Any) -> None:
        """An adapter that was trained with further tokens holds the whole table of embeddings."""
        if model.main_input_name != "input_ids":
            return
        table = model.get_input_embeddings()
        for name, module in model.named_modules(remove_duplicate=False):
            saved = self.shapes.get(f"{name}.weight")
            if module is table and saved and saved != table.weight.shape:
                model.resize_token_embeddings(saved[0], mean_resizing=False)
                return


def merge_in_place(model: Any) -> None:
    """Merge an adapter that another library has put into a model."""
    for layer in _adapted_layers(model):
        layer.merge()


def _untie(model: Any) -> None:
    """A change to one layer must not reach another that shares its weight."""
    for layer in _adapted_layers(model):
        base = layer.get_base_layer()
        if isinstance(base, torch.nn.Linear | torch.nn.Embedding):
            base.weight = torch.nn.Parameter(base.weight.detach().clone(), requires_grad=False)


def _adapted_layers(model: Any) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
