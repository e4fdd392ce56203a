"""The outputs that every engine is compared with: ONNX Runtime's, on the untouched export."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.discrete_outputs import find_origins
from trtforge.compiler.graph.expansions.quantized import goes_back_to_floats
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.prepare import native_batch, outputs_at
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import declared
from trtforge.compiler.graph.widen import HALVES, float_types, widened
from trtforge.core.batching import Input, Interface, join
from trtforge.core.errors import GraphError, TrtforgeError
from trtforge.core.samples import Sample, infer_each
from trtforge.core.tensors import Arrays, class_scores, is_float
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.program import driven
from trtforge.tasks import task_class


class Reference:
    """Runs the untouched export in fp32, in ONNX Runtime."""

    def __init__(
        self,
        source: ModelProto,
        inputs: Mapping[str, Input],
        interface: Interface,
        samples: Sequence[Arrays],
        libraries: Sequence[str] = (),
    ) -> None:
        self.inputs, self.batch = inputs, native_batch(source, inputs) or 1
        self._interface = interface
        types = {value.name: declared(value).dtype for value in source.graph.output}
        self.rounding = {
            name: float(ml_dtypes.finfo(dtype).eps)
            for name, dtype in types.items()
            if is_float(dtype) and dtype.itemsize < 4
        }
        feed = join(inputs, samples[: self.batch], self.batch)
        try:
            # ONNX Runtime would round a 16-bit graph in some places, and not in others.
            untouched = not (
                float_types(source).intersection(HALVES) or goes_back_to_floats(source)
            )
            model = self._open(
                source if untouched else widened(normalized(source)[0]), libraries, feed
            )
        except GraphError:
            model = self._open(widened(normalized(source)[0]), libraries, feed)
        self.outputs = (
            interface.outputs
            if self.batch == 1 or (self.batch == interface.only_batch and interface.has_host_parts)
            else outputs_at(model, inputs, samples, self.batch, libraries)
        )
        self._between = {*types} - {*interface.outputs} if interface.inner_tensors else set()

    def run(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Each sample's outputs."""
        behind = {name for origin in self.origins.values() for name in origin.tensors}

        def infer(feed: Arrays) -> Arrays:
            found = self.session(feed)
            return {n: a for n, a in found.items() if n in behind or n not in self._between}

        return infer_each(infer, samples, self.inputs, self.outputs, self.batch)

    def _open(self, model: ModelProto, libraries: Sequence[str], feed: Arrays) -> ModelProto:
        # Where a driver names the outputs to check, the task finds the ties in the others.
        has_own_ties = make_driver(self._interface.driver).checked_outputs
        self.origins = {} if has_own_ties else find_origins(model)
        if behind := [name for origin in self.origins.values() for name in origin.tensors]:
            model = edit.copy(model)
            edit.add_outputs(model, behind)
        self.session = driven(self._interface, Session(model, libraries))
        self.session(feed)
        return model


def checked(samples: Iterable[Sample], info: ReferenceInfo) -> Iterator[Sample]:
    """Pass reference outputs through, stopping at any that could validate nothing."""
    dataset = info.dataset
    for sample in samples:
        for name in info.outputs:
            array = sample.arrays[name]
            if array.size and is_float(array.dtype) and not np.isfinite(array).any():
                raise TrtforgeError(
                    f'the model itself gives no finite value in "{name}" for {sample}.',
                    "Check the data and its preprocessing.",
                )
            origin = info.origins.get(name)
            behind = origin.tensors if origin and origin.kind != "comparison" else []
            if any(np.isnan(sample.arrays[scores]).any() for scores in behind):
                raise TrtforgeError(
                    f'the model itself works out "{name}" from NaN for {sample}.',
                    "Check the data for missing values, and check its preprocessing.",
                )
        if task_class(dataset.task).has_class_labels:
            info.scores = info.scores or _scores(sample, info)
            count = sample.arrays[info.scores].size
            if dataset.classes and len(dataset.classes) != count:
                raise TrtforgeError(
                    f'{len(dataset.classes)} classes are named, and "{info.scores}" has {count} '
                    "scores.",
                    "List them all under `classes`, in the order of the output, or set `labels: "
                    "none`.",
                )
            if dataset.labelled and not 0 <= (-1 if sample.label is None else sample.label) < count:
                raise TrtforgeError(
                    f'{sample} has label {sample.label}, and "{info.scores}" has classes 0 to '
                    f"{count - 1}.",
                    "Correct the labels, or set `labels: none`.",
                )
        yield sample


def _scores(sample: Sample, info: ReferenceInfo) -> str:
    arrays = {name: sample.arrays[name] for name in info.outputs}
    if (name := class_scores(arrays, len(info.dataset.classes))) is None:
        raise TrtforgeError(
            "no output holds one score for each class, so accuracy cannot be measured.",
            "For a model with one score, set `task: multi-label-classification` or `task: "
            "regression`. Otherwise give a `metric` of your own, or set `task: other`.",
        )
    return name
