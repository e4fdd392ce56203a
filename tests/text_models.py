"""Tiny seeded text models, and the answers that a bundle of one gives in fp32."""

from unittest import mock

import numpy as np
import torch
import transformers
from tiny_tasks import LAYERS, WORDS

from trtforge.compiler.graph.session import Session
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.sources import hf_texts
from trtforge.ingest.sources.export import export
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import export_checked
from trtforge.tasks import task_class

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three", *WORDS]
TEXTS = [
    " ".join(np.random.default_rng(length).choice([*WORDS, "Ada", "OSLO"], length))
    for length in (1, 3, 7, 12, 19, 70)
]


def tokenizer(**options):
    return transformers.BertTokenizer(vocab={each: n for n, each in enumerate(TOKENS)}, **options)


def save(folder, architecture, options=None, **config):
    """`options` are the tokenizer's. The weights are large enough for a fault to show."""
    kind = getattr(transformers, architecture)
    usual = LAYERS | {"vocab_size": len(TOKENS), "initializer_range": 0.3, "pad_token_id": 0}
    torch.manual_seed(0)
    model = kind(kind.config_class(**usual | config)).eval()
    for each in (model, tokenizer(**options or {})):
        each.save_pretrained(folder)
    return model


class Bundled:
    """A model with the processing that its bundle has at the default lengths.

    Tracing takes seconds, and checks itself against the module. So the module runs in its place,
    unless a test asks for the graph.
    """

    def __init__(self, source, scratch, traced=False):
        def keep_module(module, make_feed, axes, opset, outputs):
            self.module, self.output_names = module, outputs
            return export_checked(module, make_feed, axes, opset, outputs) if traced else (None, 0)

        with mock.patch.object(hf_texts, "export_checked", keep_module):
            exported = export(ExportSettings(source=f"hf:{source}"))
        exported.processor.save_pretrained(scratch / "processor")
        self.graph, self.info = exported.model, exported.info
        self.session, kind = Session(self.graph) if traced else None, task_class(self.info.task)
        preprocessing = Preprocessing(
            kind="text",
            inputs=self.module.names,
            sizes=[self.info.default_ranges.get("sequence") or kind.lengths],
            outputs={"score": self.output_names[0]},
            **self.info.model_dump(include={"text", "task", "metadata"}),
        )
        self.task = kind(preprocessing, scratch / "processor")

    def outputs(self, item):
        (window,) = self.task.encode(item, lambda _: None)
        if self.session:
            return self.session(window.arrays)
        with torch.no_grad():
            found = self.module(*map(torch.from_numpy, window.arrays.values()))
        return {self.output_names[0]: (found[0] if isinstance(found, tuple) else found).numpy()}

    def answer(self, item):
        return self.task.decode([self.outputs(item)], [None])
