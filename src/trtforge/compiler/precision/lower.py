"""An fp32 graph to one at a lower precision."""

import fnmatch
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from onnx import ModelProto, NodeProto, ValueInfoProto

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.multiply_adds import count_multiply_adds
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.observe import shapes_of
from trtforge.compiler.graph.parts import host_nodes
from trtforge.compiler.graph.ragged import with_bodies
from trtforge.compiler.graph.walk import activations, nodes
from trtforge.compiler.graph.widen import EXACT
from trtforge.compiler.precision import exact_products, group_norms, hazards, operands, subgraphs
from trtforge.compiler.precision.eight_bit import with_eight_bits
from trtforge.compiler.precision.fp32_sums import with_fp32_sums
from trtforge.compiler.precision.int4 import BLOCKS, with_int4_weights
from trtforge.compiler.precision.key_biases import without_key_biases
from trtforge.compiler.precision.known_faults import without_known_faults
from trtforge.compiler.precision.long_sums import with_short_sums
from trtforge.compiler.precision.masks import FILL, with_small_fills
from trtforge.compiler.precision.offsets import offset_removers
from trtforge.compiler.precision.operands import FAMILY, Operand
from trtforge.compiler.precision.quantizers import (
    integer_matmuls,
    quantized_nodes,
    quantized_types,
    store_lone_weights,
    unquantize,
    widen_thin_ranges,
)
from trtforge.compiler.precision.ranges import entropy_ranges, peaks, shared_across_concats
from trtforge.compiler.precision.settings import LowerSettings
from trtforge.compiler.precision.shares import measure_shares
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.batching import Interface, chunks, join
from trtforge.core.config.recipe import Calibration
from trtforge.core.errors import TrtforgeError, UnsupportedError, listed, nearest
from trtforge.core.precisions import CALIBRATED, FULL_WIDTH, PRECISIONS, QUANTIZED, allows_tf32
from trtforge.core.records.dataset import CalibrationInfo
from trtforge.core.records.graph import PreparedInfo
from trtforge.core.records.lowered import Shares, Support
from trtforge.core.samples import SampleSet
from trtforge.core.tensors import Arrays, Shape
from trtforge.runtime.drivers import make_driver

CALIBRATION_BATCH = 2
FEW_FEEDS = 4


@dataclass
class Lowered:
    """A graph at one precision, with what the lowering did to it."""

    model: ModelProto
    shares: Shares
    notes: list[str] = field(default_factory=list)
    tf32: bool = True
    repaired: bool = False


class Lowering:
    """Calibrates once, so that many choices of layers to keep can be tried cheaply."""

    def __init__(
        self,
        source: ModelProto,
        interface: Interface,
        calibration: SampleSet,
        settings: LowerSettings,
        support: Mapping[str, str],
        like: "Lowering | None" = None,
    ) -> None:
        """`like` is the lowering of a graph that computes the same, whose ranges are reused."""
        self.like = like
        self.source, self.interface = source, interface
        self.calibration = SampleSet(calibration.folder.resolve())
        self.settings, self.support = settings, support
        self.precision = settings.precision
        self.half = "bf16" if self.precision == "bf16" else "fp16"
        self.tf32 = allows_tf32(self.precision)
        self.fp32_sums = False
        """Whether fp16 matmuls add up in fp32. Repair sets this, as it does `tf32`."""
        self.batch = interface.only_batch or CALIBRATION_BATCH
        self.kept_fp32 = matching(source, "keep_fp32", settings.keep_fp32)
        self.kept_16bit = matching(source, "keep_16bit", settings.keep_16bit)
        hosted = host_nodes(source, interface)
        self.on_host = {
            inner.name for n in source.graph.node if n.name in hosted for inner in with_bodies(n)
        }
        self.is_memory_bound = make_driver(interface.driver).is_memory_bound

    def lower(self, keep_fp32: Collection[str] = (), keep_16bit: Collection[str] = ()) -> Lowered:
        """Lower all but the nodes that the settings and the arguments keep."""
        keep_fp32 = {*keep_fp32, *self.kept_fp32}
        keep_16bit = {*keep_16bit, *self.kept_16bit}
        if own := quantized_types(self.source):
            if self.precision not in own:
                raise UnsupportedError(
                    f"The source is already quantised to {' and '.join(sorted(own))}, so an engine "
                    f"from it would not be {self.precision}.",
                    "Give trtforge the float model to compare precisions.",
                )
            model, notes = self.source, ["The source is already quantised, and keeps its scales."]
        elif self.precision in FULL_WIDTH:
            model, notes = self._at_32_bits()
        else:
            model, notes = self._below_32_bits(keep_fp32, keep_16bit)
        model, norms = group_norms.with_own_epsilons(model, self._harmless_norms)
        if norms:
            notes.append(
                f"Spelled out, as TensorRT would ignore their epsilon: {listed(norms, 4)}."
            )
        handoffs = self.interface.handoffs
        model, norms = group_norms.without_norms_of_inputs(model, handoffs, self.on_host)
        if norms:
            notes.append(f"Spelled out, as their kernel fails on some cards: {listed(norms, 4)}.")
        shares = measure_shares(model, self.costs, self.batch, self.tf32, self.on_host)
        if self.precision != "fp32" and not shares.has(self.precision):
            raise UnsupportedError(
                f"Nothing in the model would be {self.precision}, so no engine gets that name.",
                *notes,
            )
        return Lowered(with_fp32_sums(model) if self.fp32_sums else model, shares, notes, self.tf32)

    def calibrated_by(self, method: Calibration, samples: SampleSet | None = None) -> "Lowering":
        """The same graph and precision, with scales from another method or other samples."""
        settings = self.settings.model_copy(update={"calibration": method})
        return Lowering(
            self.source, self.interface, samples or self.calibration, settings, self.support, self
        )

    def feeds(self) -> Iterator[Arrays]:
        """The calibration samples, in batches."""
        for chunk in chunks(self.calibration, self.batch):
            yield self.interface.typed(
                join(self.interface.inputs, [s.arrays for s in chunk], self.batch)
            )

    @cached_property
    def costs(self) -> dict[str, int]:
        """Each matmul's multiply-adds."""
        feeds, libraries = list(islice(self.feeds(), FEW_FEEDS)), self.settings.onnxruntime_ops
        inner = subgraphs.multiply_adds_in_bodies(self.source, feeds, libraries)
        return count_multiply_adds(self.source, feeds[0], libraries) | inner

    @cached_property
    def unmasked(self) -> tuple[ModelProto, list[str]]:
        """The fp32 graph that lowering starts from, and the mask constants clamped in it."""
        feeds = list(islice(self.feeds(), FEW_FEEDS))
        return with_small_fills(self._unbiased[0], feeds, self.settings.onnxruntime_ops)

    @cached_property
    def _unbiased(self) -> tuple[ModelProto, list[str]]:
        return without_key_biases(self.source, next(self.feeds()), self.settings.onnxruntime_ops)

    @cached_property
    def peaks(self) -> dict[str, float]:
        """The largest magnitude in each float tensor."""
        if self.like is None:
            return self._measured_peaks(None)
        if self.like.source is self.source:
            return self.like.peaks
        # A rewrite leaves most tensors as they were, and a few samples show the size of the rest.
        own = self._measured_peaks(FEW_FEEDS)
        return {name: max(peak, self.like.peaks.get(name, 0)) for name, peak in own.items()}

    def _measured_peaks(self, most_feeds: int | None) -> dict[str, float]:
        def feeds() -> Iterator[Arrays]:
            return islice(self.feeds(), most_feeds)

        model, libraries = self.unmasked[0], self.settings.onnxruntime_ops
        return subgraphs.largest_everywhere(peaks, model, feeds, libraries, self.on_host)

    @cached_property
    def flat(self) -> ModelProto:
        """The graph in which hazards are looked for, with its bodies written in line."""
        return subgraphs.flattened(self.unmasked[0])

    @cached_property
    def out_of_range(self) -> list[str]:
        """The nodes that must stay in fp32."""
        found = hazards.out_of_range(self.flat, self.peaks, self.half)
        squares = hazards.mean_squares(self.source) if self.is_memory_bound else []
        return self._own([*found, *squares])

    @cached_property
    def needing_digits(self) -> list[str]:
        """The nodes that make a wide angle, or take a large offset from the inputs."""
        model, feeds = self.unmasked[0], list(islice(self.feeds(), FEW_FEEDS))
        found = hazards.wide_angles(self.flat, self.peaks, self.is_short)
        kept = {*found, *self.out_of_range, *hazards.never_lowered(self.flat), *self.on_host}
        return self._own([*found, *offset_removers(model, feeds, self.half, kept)])

    @cached_property
    def epsilon_errors(self) -> dict[str, float]:
        """The error of each group norm, if TensorRT gave it another epsilon."""
        if self.like:
            return self.like.epsilon_errors
        feeds = islice(self.feeds(), FEW_FEEDS)
        return group_norms.epsilon_errors(self.source, feeds, self.settings.onnxruntime_ops)

    @property
    def _harmless_norms(self) -> set[str]:
        width = self.precision if self.precision in FULL_WIDTH else self.half
        most = group_norms.ALLOWANCE * PRECISIONS[width].relative_error
        return self.on_host | {name for name, error in self.epsilon_errors.items() if error <= most}

    def is_short(self, node: NodeProto, most: int = exact_products.MOST_TERMS) -> bool:
        """Whether a node is a matmul that is written out where it is kept, to avoid TF32."""
        shapes = self._operand_shapes if node.op_type in exact_products.PRODUCTS else {}
        if not shapes or not shapes.keys() >= {*node.input[:2]}:
            return False
        if self._activations.issuperset(node.input[:2]):
            most = min(most, exact_products.MOST_TERMS_WITH_NO_WEIGHT)
        return exact_products.is_short(node, shapes, most)

    def with_exact_products(
        self, model: ModelProto, kept: Collection[str]
    ) -> tuple[ModelProto, set[str]]:
        """The graph with the short matmuls among `kept` written out, and the nodes that do it."""
        own = (node for node in model.graph.node if node.name in kept and self.tf32)
        short = {n.name for n in own if n.name not in self.on_host and self.is_short(n)}
        return exact_products.with_exact_products(
            model, short, self._operand_shapes if short else {}
        )

    @cached_property
    def _activations(self) -> set[str]:
        return activations(self.source.graph)

    @cached_property
    def _operand_shapes(self) -> dict[str, Shape]:
        products = (n for n in self.source.graph.node if n.op_type in exact_products.PRODUCTS)
        names = {name for node in products for name in node.input[:2]}
        return shapes_of(self.source, names, next(self.feeds()), self.settings.onnxruntime_ops)

    @cached_property
    def quantized(self) -> tuple[ModelProto, list[str]]:
        """The fp32 graph with every Q/DQ pair that this runtime builds, and notes on the rest."""
        source = self.unmasked[0]
        if self.precision == "int4":
            if self.support.get("MatMul") == "none":
                return source, ["This TensorRT has no int4 MatMul."]
            what = f"the weights of matrix products that sum over a multiple of {BLOCKS[-1]} values"
            return tidied(with_int4_weights(source)), [f"int4 holds {what}. They multiply in fp16."]
        samples = CalibrationInfo.load(self.calibration.folder)
        if samples.borrowed:
            raise UnsupportedError(
                f"{self.precision} needs calibration, and dataset.calibration_samples is 0.",
                "Raise it.",
            )
        if samples.unasked_random:
            raise UnsupportedError(
                f"{self.precision} needs calibration, and random data gives wrong scales.",
                "Give real `data`, or set `calibration_data: sample:random` to measure speed only.",
            )
        model = tidied(self._with_pairs(source))
        used = {FAMILY.get(node.op_type) for node in quantized_nodes(model)}
        lacking = {
            op: level for op, level in self.support.items() if level != "full" and op in used
        }
        # A step is bound by reading its weights, and its states have outliers that int8 would clip.
        only_weights = self.is_memory_bound and self.precision == "int8" and not self._is_classic
        if only_weights and "MatMul" not in lacking:
            unquantize(model, lambda node, is_weight: not is_weight or node.op_type == "Conv")
            return model, ["In a loop int8 holds the weights of products. They multiply in fp16."]

        def unbuildable(node: NodeProto, is_weight: bool) -> bool:
            level = lacking.get(FAMILY.get(node.op_type, ""), "full")
            return level == "none" or (level == "weights" and not is_weight)

        if not used:
            has_bodies = any(with_bodies(node)[1:] for node in model.graph.node)
            layers = "No layer outside a loop or a branch" if has_bodies else "No layer"
            return model, [f"{layers} is large enough to gain from {self.precision}."]
        unquantize(model, unbuildable)
        if self.precision == "int8":
            widen_thin_ranges(model, len(self.calibration))
        notes = [
            f"This TensorRT has no {self.precision} {op}, so those nodes compute in fp16"
            + (f" from {self.precision} weights." if level == "weights" else ".")
            for op, level in lacking.items()
        ]
        return model, notes

    @property
    def _is_convolutional(self) -> bool:
        convolutions = (node for node in self.source.graph.node if node.op_type == "Conv")
        return 2 * sum(self.costs.get(n.name, 0) for n in convolutions) > sum(self.costs.values())

    def _with_pairs(self, source: ModelProto) -> ModelProto:
        chosen, libraries = self._operands(source), self.settings.onnxruntime_ops
        # Peaks from another graph or other samples show what fits in 16 bits, but are no scales.
        is_reusable = self._has_own_peaks or self.is_memory_bound
        measured = self.peaks if is_reusable else peaks(source, self.feeds(), libraries)
        ranges = {operand.tensor: measured[operand.tensor] for operand in chosen}
        if self.settings.calibration == "entropy":
            moving = {name: ranges[name] for name in sorted(activations(source.graph) & {*ranges})}
            ranges |= entropy_ranges(source, self.feeds(), moving, libraries)
        ranges = shared_across_concats(source, ranges)
        # A decoder's states have outliers so large that the rest need all of fp8's exponents.
        return with_eight_bits(source, self.precision, chosen, ranges, not self.is_memory_bound)

    @property
    def _has_own_peaks(self) -> bool:
        if (like := self.like) is None:
            return True
        is_same = like.source is self.source and like.calibration.folder == self.calibration.folder
        return is_same and like._has_own_peaks

    def _operands(self, source: ModelProto) -> set[Operand]:
        has_convolutions = self.support.get("Conv", "full") == "full"
        keeps_weights = self.is_memory_bound or (self._is_convolutional and not has_convolutions)
        chosen = operands.of_plain_layers(source, self.peaks) if keeps_weights else set()
        chosen = chosen or operands.of_faster_layers(source, self.peaks, self.precision)
        if not chosen and self.interface.was_quantized:
            return operands.of_plain_layers(source, self.peaks, narrowest=1)
        # Pairs on other nodes pay only where they keep a chain of convolutions in 8 bits. On a
        # transformer's residual stream, whose outliers they clip, they only cost accuracy.
        if chosen and has_convolutions and self._is_convolutional:
            chosen |= operands.between_convolutions(source, self.peaks, self.precision, chosen)
        return chosen

    @property
    def _is_classic(self) -> bool:
        return bool(self.settings.runtime and self.settings.runtime.name == "tensorrt")

    def _at_32_bits(self) -> tuple[ModelProto, list[str]]:
        if self.tf32 or self._is_classic or self.is_memory_bound:
            return self.source, []
        plain = [name for name, port in self.interface.outputs.items() if not port.selected]
        outputs, libraries = [*plain, *self.interface.handoffs], self.settings.onnxruntime_ops
        short = with_short_sums(self.source, next(self.feeds()), outputs, self.on_host, libraries)
        note = "The model magnifies small errors, so long sums are taken in parts, at some cost."
        return (short, [note]) if short else (self.source, [])

    def _below_32_bits(
        self, keep_fp32: set[str], keep_16bit: set[str]
    ) -> tuple[ModelProto, list[str]]:
        model, fills = self.unmasked
        notes = []
        if fills:
            notes.append(
                f"Mask constants were clamped to {FILL:g}, with equal outputs: {listed(fills)}."
            )
        if biases := self._unbiased[1]:
            notes.append(f"Biases of keys were dropped, with equal outputs: {listed(biases)}.")
        never = hazards.never_lowered(self.flat)
        always = {*self.on_host, *never}
        if too_wide := [name for name in self.out_of_range if name not in always]:
            notes.append(f"Kept in fp32, as {self.half} cannot hold them: {listed(too_wide)}.")
        known = edit.inferred(model)
        places = self._own(
            hazards.coordinates(self.flat, known, self.interface.handoffs, self.is_short)
        )
        moves = {node.name for node in nodes(model.graph) if node.op_type in EXACT} | self.on_host
        if shown := [name for name in places if name not in moves]:
            notes.append(f"Kept in fp32, as they decide places or selections: {listed(shown)}.")
        if unknown := [name for name in hazards.untyped(model, known) if name not in self.on_host]:
            notes.append(f"Kept in fp32, as ONNX cannot tell their types: {listed(unknown)}.")
        if fine := [n for n in self.needing_digits if n not in {*always, *too_wide, *moves}]:
            notes.append(f"Kept in fp32, as {self.half} has too few digits: {listed(fine)}.")
        exact = {*keep_fp32, *self.needing_digits, *places}
        full = {*exact, *self.out_of_range, *self.on_host, *self._kept_in_bodies(known, notes)}
        if self.precision in QUANTIZED:
            model, said = edit.copy(self.quantized[0]), self.quantized[1]
            unquantize(model, lambda node, _: node.name in full or node.name in keep_16bit)
            notes += said
            never = hazards.never_lowered(subgraphs.flattened(model))
            if self.precision == "int8" and not self._is_classic:
                full.update(integer_matmuls(model))
        model, written_out = self.with_exact_products(model, exact)
        full.update(never, written_out)
        model = to_half(model, self.half, full)
        if self.precision in CALIBRATED:
            store_lone_weights(model)
        model, respelled = without_known_faults(tidied(model))
        if respelled:
            notes.append(f"Respelled, to avoid known faults of TensorRT's: {listed(respelled, 4)}.")
        return model, notes

    def _kept_in_bodies(self, known: Mapping[str, ValueInfoProto], notes: list[str]) -> set[str]:
        """Return the nodes that stay in fp32 for what they do in a loop or a branch."""
        model = self.unmasked[0]
        owners = [node for node in model.graph.node if node.name not in self.on_host]
        bodies = {node.name: with_bodies(node)[1:] for node in owners}
        unreached = subgraphs.unreached(model, self.peaks, known)
        partly = [name for name, inner in bodies.items() if any(n.name in unreached for n in inner)]
        if partly:
            notes.append(f"Kept in fp32: what no calibration sample runs in {listed(partly)}.")
        if endless := subgraphs.open_ended(model, known):
            notes.append(f"Kept in fp32, as rounding might never let them end: {listed(endless)}.")
        layers = [n.name for inner in bodies.values() for n in inner if self.costs.get(n.name)]
        if layers and self.precision in QUANTIZED:
            notes.append(f"Not quantised, as they are in a loop or a branch: {listed(layers)}.")
        return {*unreached, *endless, *subgraphs.accumulators(model)}

    def _own(self, names: Iterable[str]) -> list[str]:
        """Return each of these names once, without those that only the flat graph has."""
        own = {node.name for node in nodes(self.source.graph)}
        return [name for name in dict.fromkeys(names) if name in own]


def matching(model: ModelProto, key: str, patterns: Sequence[str]) -> list[str]:
    """Return the nodes that the names or patterns under a key select."""
    names = [node.name for node in nodes(model.graph)]
    matched = []
    for pattern in patterns:
        found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not found:
            raise TrtforgeError(f'{key}: no node is named "{pattern}".', nearest(pattern, names))
        matched += found
    return matched


def open_lowering(
    settings: LowerSettings, prepared: Path, calibration: Path, support: Path, lean: bool = False
) -> Lowering:
    """The lowering of a prepared graph, from the folders of the stages before it.

    A `lean` one leaves the weights on disk. Its graphs can be saved, but not searched or emulated.
    """
    source = (files.load_lean if lean else files.load)(prepared / files.MODEL)
    interface = PreparedInfo.load(prepared).interface
    operators = Support.load(support).operators
    return Lowering(source, interface, SampleSet(calibration), settings, operators)
