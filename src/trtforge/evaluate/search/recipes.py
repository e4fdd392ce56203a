"""A recipe to the graph that it describes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.graph.crossings import fitted
from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.precision.lower import Lowered, Lowering, matching
from trtforge.compiler.precision.quantizers import quantized_nodes, quantized_types
from trtforge.compiler.rewrites import all_rewrites
from trtforge.compiler.rewrites.apply import in_order, rewritten
from trtforge.compiler.rewrites.interface import with_input_type
from trtforge.core.batching import Interface, join
from trtforge.core.config.recipe import InputType, Recipe
from trtforge.core.errors import GraphError, TrtforgeError, UnsupportedError, listed
from trtforge.core.precisions import CALIBRATED
from trtforge.core.records.dataset import CalibrationInfo
from trtforge.core.samples import SampleSet
from trtforge.core.tensors import Arrays
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.tensorrt.library import lacks

MOST_GROUPS = 4
MAX_POSITIONS = 6
NEARLY_ALL = 0.95


class GraphFromRecipe:
    """Remembers the last rewritten graph and its calibrations, which many recipes share."""

    def __init__(
        self,
        plain: Lowering,
        support: Mapping[str, Mapping[str, str]],
        input_type: InputType | None,
        batch: int,
        slow_8_bits: bool = False,
    ) -> None:
        self.plain, self._support, self._input_type = plain, support, input_type
        self._slow_8_bits = slow_8_bits
        self._growth = batch / plain.batch
        self._proved: frozenset[str] = frozenset()
        """The rewrites that have been seen to keep the outputs."""
        self._asked: tuple[list[str], list[str]] = [], []
        self._idle: list[str] = []
        self._positions: dict[str, None] = {}
        self._graph = plain.source
        self._lowerings: dict[tuple[str, Path], Lowering] = {}

    @cached_property
    def interface(self) -> Interface:
        """How every recipe's engine is called."""
        if not self._input_type:
            return self.plain.interface
        return self._with_input_type(files.skeleton(self.plain.source)[0], self._input_type)[1]

    def make(self, recipe: Recipe, samples: SampleSet | None = None) -> tuple[Lowered, Interface]:
        """Scales come from `samples`, or else from all the calibration samples."""
        lowering = self.lowering(recipe, samples)
        lowering.fp32_sums = recipe.fp32_sums
        lowered = lowering.lower(keep_16bit=matching(self._graph, "keep_16bit", recipe.keep_16bit))
        if self._idle:
            lowered.notes.append(f"These rewrites changed nothing: {', '.join(self._idle)}.")
        if self._input_type:
            lowered.model = self.taking_input_type(lowered.model)
            lowered.notes.append(
                f"The engine takes {self._input_type} where the model took floats."
            )
        return lowered, self.interface

    def taking_input_type(self, model: ModelProto) -> ModelProto:
        """A lowered graph with the inputs that `interface` describes."""
        return self._with_input_type(model, self._input_type)[0] if self._input_type else model

    def lowering(self, recipe: Recipe, samples: SampleSet | None = None) -> Lowering:
        """The lowering of the graph that the recipe's rewrites give."""
        plain, samples = self.plain, samples or self.plain.calibration
        if (recipe.rewrites, recipe.skip) != self._asked:
            graph, idle, met = self._source, list[str](), dict[str, None]()
            for name in in_order(recipe.rewrites):
                if new := self._rewritten(graph, name, recipe.skip, met):
                    graph = new
                else:
                    idle.append(name)
            if unknown := [position for position in recipe.skip if position not in met]:
                raise UnsupportedError(
                    f"The recipe's rewrites have no place {listed(unknown)} to skip.",
                    f"They have {listed(met)}." if met else "Remove `skip`.",
                )
            self._start_from(graph.model, recipe, idle)
        changes = {
            "precision": recipe.precision,
            "calibration": recipe.calibration or plain.settings.calibration,
            "keep_fp32": [*plain.kept_fp32, *self._kept_by(recipe)],
            "keep_16bit": plain.kept_16bit,
        }
        if (key := (str(changes), samples.folder)) not in self._lowerings:
            settings = plain.settings.model_copy(update=changes)
            support = self._support.get(recipe.precision, {})
            self._lowerings[key] = Lowering(
                self._graph, plain.interface, samples, settings, support, like=plain
            )
        return self._lowerings[key]

    @cached_property
    def applicable(self) -> list[str]:
        """The rewrites that change the graph and keep its outputs, when applied in turn."""
        graph, found = self._source, list[str]()
        for name in () if quantized_types(graph.model) else all_rewrites():
            try:
                if new := self._rewritten(graph, name, (), self._positions):
                    graph, found = new, [*found, name]
            except UnsupportedError:
                continue
        self._start_from(graph.model, Recipe(rewrites=found), [])
        return found

    @property
    def positions(self) -> list[str]:
        """Where each rewrite that applies in several positions can be left out."""
        found = ([p for p in self._positions if p.split()[0] == name] for name in self.applicable)
        return [position for own in found if 1 < len(own) <= MAX_POSITIONS for position in own]

    def cannot_gain(self, recipe: Recipe) -> str | None:
        """Why 8 bits are not worth a trial, where the runtime has no faster kernel for them."""
        plain, support = self.plain, self._support.get(recipe.precision, {})
        if recipe.precision not in CALIBRATED or quantized_types(plain.source):
            return None
        # A memory-bound model holds only its weights in 8 bits, and multiplies in fp16.
        if self._slow_8_bits and not plain.is_memory_bound:
            return "On this GPU, this runtime multiplies more slowly at 8 bits than at fp16."
        if support.get("Conv") != "weights":
            return None
        convolutions = (node for node in plain.source.graph.node if node.op_type == "Conv")
        work = sum(plain.costs.get(node.name, 0) for node in convolutions)
        if work <= NEARLY_ALL * sum(plain.costs.values()):
            return None
        return f"This runtime has no {recipe.precision} convolution, and the model has little else."

    def groups(self, recipe: Recipe, samples: SampleSet | None = None) -> list[list[str]]:
        """Whether 8 bits pay depends on a matmul's shape, so like shapes go together.

        Nodes with no weights, and the shapes with the least work, make up the last group.
        """
        lowering = self.lowering(recipe, samples)
        sizes = {t.name: tuple(t.dims) for t in lowering.source.graph.initializer}
        shapes = {n.name: sizes.get(n.input[1]) for n in self._graph.graph.node if n.input[1:]}
        alike = defaultdict(list)
        for node in quantized_nodes(lowering.quantized[0]):
            alike[shapes.get(node.name)].append(node.name)
        groups = sorted(alike.values(), key=lambda g: -sum(lowering.costs.get(n, 0) for n in g))
        rest = [layer for group in groups[MOST_GROUPS - 1 :] for layer in group]
        return [*groups[: MOST_GROUPS - 1], *filter(None, [rest])]

    def _kept_by(self, recipe: Recipe) -> list[str]:
        """Rewrites make and remove nodes, so names that suit one recipe may not suit the next."""
        try:
            return matching(self._graph, "keep_fp32", recipe.keep_fp32)
        except TrtforgeError as error:
            raise UnsupportedError(f"With this recipe's rewrites, {error}") from error

    def _with_input_type(self, model: ModelProto, dtype: InputType) -> tuple[ModelProto, Interface]:
        pixels = CalibrationInfo.load(self.plain.calibration.folder).pixels
        return with_input_type(model, self.plain.interface, dtype, pixels)

    @cached_property
    def _source(self) -> Observed:
        plain = self.plain
        return Observed(plain.source, next(plain.feeds()), plain.settings.onnxruntime_ops)

    @cached_property
    def _ends(self) -> list[Arrays]:
        """A feed at each end of the shapes' ranges that is not the usual size."""
        plain, ports = self.plain, self.plain.interface.inputs
        (sample,) = plain.calibration.first(1)
        return [
            plain.interface.typed(join(ports, [fitted(sample, ports, end)], plain.batch))
            for end in ("min_shape", "max_shape")
            if any(getattr(port, end) != port.shape for port in ports.values())
            if not make_driver(plain.interface.driver).owns_shapes
        ]

    def _start_from(self, graph: ModelProto, recipe: Recipe, idle: list[str]) -> None:
        self._graph, self._idle, self._lowerings = graph, idle, {}
        self._asked = recipe.rewrites, recipe.skip

    def _rewritten(
        self, graph: Observed, name: str, skip: Collection[str], met: dict[str, None]
    ) -> Observed | None:
        plain, using = self.plain, self.plain.settings.runtime
        if name == "attention" and using and lacks(using, "Attention"):
            raise UnsupportedError(f'The rewrite "attention" needs a newer release than {using}.')
        try:
            new = rewritten(graph, name, self._growth, name in self._proved, skip, met, self._ends)
        except GraphError as error:
            raise UnsupportedError(f'The rewrite "{name}" failed: {error}') from error
        names = {node.name for node in (new or graph).model.graph.node}
        if lost := {*plain.kept_fp32, *plain.kept_16bit} - names:
            raise UnsupportedError(f'The rewrite "{name}" would remove {listed(sorted(lost))}.')
        self._proved |= {name} if new else set()
        return new
