"""What a task is. Each is registered in `trtforge.tasks.TASKS`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.records.preprocessing import Kind, Preprocessing
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.item import Item, Note, Window

if TYPE_CHECKING:
    from PIL.Image import Image

    from trtforge.tasks.data import TaskData
    from trtforge.tasks.gpu.base import GpuPostprocessor
    from trtforge.tasks.modalities.images import Frame

Answer = Any
Used = dict[str, tuple[Array, Array]]
"""An engine's values and the reference's, by output. A further piece of one is `OUTPUT#PIECE`."""
MOST_CHANCE = 0.9
"""Where luck alone would score more than this, the labels cannot show a model's skill."""


@dataclass(frozen=True)
class Scale:
    """How a score is read."""

    max_loss: float | None = None
    """The default limit on its loss against the reference."""
    lower_is_better: bool = False
    is_fraction: bool = True


class TaskOptions(BaseModel):
    """A task's keys of `postprocess`. Each is None unless the user or `read` sets it."""


class OutputOptions(TaskOptions):
    """For a task that reads one output: which one, where several could hold the answer."""

    output: str | None = None


class TaskMetadata(BaseModel):
    """What the model's source and `read` found out about a model, for its bundle to keep."""

    model_config = ConfigDict(extra="allow")  # A modality keeps its own fields here too.


class Task:
    """All that is particular to one kind of model. It imports what only scoring needs late."""

    takes: ClassVar[Kind | None] = None
    """None where the data says what the items are, and validation compares outputs alone."""
    libraries: ClassVar[Sequence[str]] = ()
    """The optional libraries that it needs, by the names that pip knows. The probe checks them."""
    extra: ClassVar[str | None] = None
    """The extra of trtforge that installs them."""
    heads: ClassVar[Mapping[str, Sequence[str]]] = {}
    """How transformers' classes for it end, each with the names of the outputs to export."""
    named_heads: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The same for classes that have another task, unless the user names this one."""
    head_metadata: ClassVar[Mapping[str, Any]] = {}
    """The fields of its `Metadata` that hold for each of those classes."""
    lengths: ClassVar[Range | None] = None
    """For text or audio, unless `shapes` says otherwise."""
    Options: ClassVar[type[TaskOptions]] = TaskOptions
    Metadata: ClassVar[type[TaskMetadata]] = TaskMetadata
    has_label_files: ClassVar[bool] = False
    """Whether it reads labels from the file or folder that the key `labels` names."""
    has_class_labels: ClassVar[bool] = False
    """Whether a sample has one class as its label, and one output holds a score for each class."""
    parses_labels: ClassVar[bool] = False
    """Whether the usual readers give it their labels as text, for `parse_labels` and its scores."""
    label_headings: ClassVar[Sequence[str]] = ()
    """Further headings that a table's column of labels may have."""
    empty_label_is_a_label: ClassVar[bool] = False
    """Whether an empty cell says that no class is true, and is no missing label."""
    has_scored_entries: ClassVar[bool] = False
    """Whether a plain answer is a list of entries that each have a `score`."""
    likely_settings: ClassVar[Sequence[str]] = ("classes",)
    """What to check, beside the preprocessing, if the reference scores near chance."""
    is_vector: ClassVar[bool] = False
    """Whether its answer is one pooled vector, whose direction matters."""
    is_raw: ClassVar[bool] = False
    """Whether its answer is the outputs themselves, which may then hold any value."""
    resizes_whole_image: ClassVar[bool] = False
    """Whether `encode` only resizes an image into its `whole_frame`, so that the GPU may do it."""
    pads_width: ClassVar[bool] = False
    """Whether `encode` pads an image on the right, to the next of any `buckets`."""
    pads_images: ClassVar[bool] = False
    """Whether it pads an image to the multiple that the model needs, which its metadata gets."""
    classes_are_tokens: ClassVar[bool] = False
    """Whether `classes` lists a vocabulary, in which white space is a token too."""
    values_beside_classes: ClassVar[Sequence[int]] = (0,)
    """How many values an output's axis may hold beyond its classes, such as a box or a blank."""
    item_columns: ClassVar[Mapping[str, Sequence[str]] | None] = None
    """The headings of `text` and `text_pair` in a table of items. None is a classifier's."""
    scales: ClassVar[Mapping[str, Scale]] = {}
    """Its scores. The first also measures agreement with the reference's answers."""
    slack: ClassVar[float] = 2
    """That agreement may fall this many times as far as a classifier's."""
    decides: ClassVar[str] = "the items"
    """What messages call its decisions. It is empty where an answer holds none."""
    decides_classes: ClassVar[bool] = True
    """Whether a decision chooses a class, so that each class can be judged alone."""

    def __init__(self, preprocessing: Preprocessing, processor_folder: Path = Path()) -> None:
        self.preprocessing, self.folder = preprocessing, processor_folder
        self.options = self.Options.model_validate(preprocessing.postprocess)
        self.metadata = self.Metadata.model_validate(preprocessing.metadata)

    # Serving.

    def encode(self, item: Any, note: Note) -> list[Window]:
        """One item as inputs. All its windows have one shape."""
        raise NotImplementedError

    def whole_frame(self, size: tuple[int, int], note: Note) -> "Frame | None":
        """Where an image of this width and height lies in its one window. None if it needs more."""
        from trtforge.tasks.modalities.images import ImageEncoder

        return ImageEncoder(self.preprocessing, self.folder).frame(size, note)

    def look_ahead(self, items: Sequence[Any]) -> None:
        """Do what is quicker for several items at once. `encode` may then be called for each."""

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The answer, from the outputs of an item's windows."""
        raise NotImplementedError

    def plain(self, answer: Answer) -> Any:
        """An answer as a caller gets it: what JSON can hold, but that an image is an array."""
        return answer

    def answers(self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any]) -> list[Any]:
        """The plain answers to several items, which a task may be able to make together."""
        return [self.plain(answer) for answer in map(self.decode, outputs, abouts)]

    def answers_from(
        self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any], min_score: float | None
    ) -> list[Any]:
        """The same, with only the entries that score at least `min_score`, if that is given."""
        answers = self.answers(outputs, abouts)
        if min_score is None:
            return answers
        return [[entry for entry in own if entry["score"] >= min_score] for own in answers]

    def gpu_postprocessor(self) -> "type[GpuPostprocessor] | None":
        """What gives the answers of `answers_from` on the GPU, for an image of one window.

        It counts only for the class that defines it, and not for a subclass.
        """
        return None

    def draw(self, image: "Image", answer: Any) -> "Image | None":
        """The picture of a plain answer, for `trtforge predict --draw`.

        `image` is the item in RGB at its own size, and may be drawn on. With None, the answer is
        written under the image as it is printed.
        """
        return None

    @classmethod
    def typed_item(cls, text: str) -> Any:
        """The item that a text on the command line stands for. A list of two texts is a pair."""
        from trtforge.tasks.readers.list_cells import parse_cell

        value: Any = parse_cell(text, "the item")
        if cls.item_columns and "text_pair" in cls.item_columns:
            if value is None:
                raise TrtforgeError(
                    f"this model takes two texts, and was given {text!r}.",
                    """Write it as JSON, such as '["Who?", "It was Ada."]', or give a table.""",
                )
            return value
        return value if is_texts(value) and len(value) == 2 else text

    # Exporting and reading.

    @classmethod
    def of_head(cls, name: str, config: Any, main_input: str) -> str:
        """The task of a model of transformers that has one of this task's `heads`."""
        return name

    @classmethod
    def class_names(cls, labels: Sequence[str]) -> list[list[str]]:
        """The names that each class goes by, from the labels in such a model's config."""
        return [[label] for label in labels]

    @classmethod
    def listed_classes(
        cls, lines: list[str], file: Path, fits: Callable[[list[str]], bool]
    ) -> list[str]:
        """The classes in a `classes` file. `fits` says whether the model could have a list."""
        from trtforge.tasks.readers.name_lists import names_of, tokens_of

        return (tokens_of if cls.classes_are_tokens else names_of)(lines, file, fits)

    @classmethod
    def default_sides(cls, metadata: Mapping[str, Any]) -> dict[str, Range]:
        """An image's `height` and `width`, where the graph, its source and `shapes` give none.

        `metadata` is what the source knows of the model.
        """
        return {}

    @classmethod
    def exported(cls, result: Any, names: Sequence[str]) -> tuple[Any, ...]:
        """The outputs to export, from what a model of transformers returns."""
        return tuple(getattr(result, name) for name in names)

    def read(self, data: "TaskData") -> Iterator[Item]:
        """Find which outputs hold what, then give the user's items with their labels."""
        raise NotImplementedError

    def parse_labels(self, written: Collection[str], outputs: Arrays, note: Note) -> dict[str, Any]:
        """With `parses_labels`: what each written label means. `outputs` are one sample's."""
        raise NotImplementedError

    def inspect(self, outputs: Iterator[Arrays]) -> None:
        """For a task with no `read`: settle how answers are read, from every sample's outputs."""

    def record_findings(self) -> None:
        """Put the options and metadata that `read` settled into the record that bundles keep."""
        self.preprocessing.postprocess = self.options.model_dump(exclude_none=True)
        self.preprocessing.metadata = self.metadata.model_dump()

    # Validation.

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The part of a window's outputs that its answer depends on."""
        return {
            name: (actual[name], expected[name]) for name in self.preprocessing.outputs.values()
        }

    def unread(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Rows that come with the answers and count in no score, so that none can excuse them."""
        return {}

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """The decisions in the answer to one item, or to one group, from all of its windows."""
        raise NotImplementedError

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """The reference's answers, in the form of labels."""
        return answers()

    def tally(self, answer: Answer, label: Any) -> Any:
        """All that the scores need of one item, in little memory."""
        raise NotImplementedError

    def tally_outputs(self, outputs: Sequence[Arrays], abouts: Sequence[Any], label: Any) -> Any:
        """The tally of the answer that an item's outputs give."""
        return self.tally(self.decode(outputs, abouts), label)

    def merge(self, tallies: Sequence[Any]) -> Any:
        """The tally of a group of items."""
        return tallies[0]

    def score(self, tallies: Any) -> dict[str, float]:
        """The scores of some groups. Tallies that are arrays come stacked."""
        raise NotImplementedError

    def skill(self, tallies: Any) -> float | None:
        """How far the first score lies from chance, which is 0, towards a perfect one, which is 1.

        It is None where these labels cannot show that. By default, chance scores nothing.
        """
        name, scale = next(iter(self.scales.items()))
        if (score := self.score(tallies).get(name)) is None:
            return None
        return 1 - score if scale.lower_is_better else score

    def disagreement(self, tallies: Any) -> float | None:
        """How far the first score falls, for tallies against the reference's answers."""
        name, scale = next(iter(self.scales.items()))
        if (score := self.score(tallies).get(name)) is None:
            return None
        return score if scale.lower_is_better else 1 - score

    @property
    def least_score(self) -> float:
        """The score under which the model gives no entry, whatever a call asks for."""
        return 0

    @property
    def agreement_by(self) -> str:
        """What `disagreement` measures."""
        return next(iter(self.scales))

    def written(self, label: Any) -> Any:
        """A label as a user's metric gets it."""
        return label

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> Any:
        """A group's answers for the report, as a text or an image. Each has its first window."""
        raise NotImplementedError

    def show_difference(self, expected: Answer, actual: Answer, window: Window) -> Any:
        """For an answer that is shown as an image: a `drawing.Difference`, or None for none."""
        return None

    # For the tasks' own use.

    def class_name(self, number: int) -> str:
        """With no names, the number."""
        return (
            self.preprocessing.classes[number]
            if 0 <= number < len(self.preprocessing.classes)
            else str(number)
        )

    def class_number(self, name: str) -> int:
        """The reverse of `class_name`. Of classes that share a name, the first."""
        classes = self.preprocessing.classes
        return classes.index(name) if name in classes else int(name)

    def output(self, role: str, outputs: Arrays) -> Array:
        """The output that holds something. Floats come as fp32, whatever the engine gave."""
        array = outputs[self.preprocessing.outputs[role]]
        return array.astype(np.float32, copy=False) if is_float(array.dtype) else array

    def find(
        self, role: str, outputs: Arrays, fits: Callable[[Array], bool], words: Sequence[str] = ()
    ) -> Array:
        """Record which output holds something: the one that fits, by its name if several do.

        A task with `OutputOptions` refuses where that leaves several. Any other takes its outputs
        in their order.
        """
        free = [
            n
            for n, a in outputs.items()
            if n not in self.preprocessing.outputs.values() and fits(a)
        ]
        if not free:
            raise self.misfit(f"no output has the shape of the {role}", outputs)
        if (wanted := getattr(self.options, "output", None)) and wanted not in free:
            raise self.misfit(f'postprocess.output, "{wanted}", cannot hold the {role}', outputs)
        fitting = [wanted] if wanted else by_name(free, (role, *words))
        is_only = isinstance(self.options, OutputOptions)
        self.preprocessing.outputs[role] = only_output(fitting) if is_only else fitting[0]
        return self.output(role, outputs)

    def misfit(self, what: str, outputs: Arrays) -> TrtforgeError:
        """The error for a model whose outputs are not this task's."""
        shapes = listed(f"{name} {list(array.shape)}" for name, array in outputs.items())
        return TrtforgeError(
            f"the task is {self.preprocessing.task}, and {what}. The model gives {shapes}.",
            "See docs/tasks.md for the outputs that it takes, or set `task: other`.",
        )


def by_name(outputs: list[str], words: Sequence[str]) -> list[str]:
    """The outputs whose names hold the first word that any holds, or else all of them."""
    by_word = ([name for name in outputs if word in name.lower()] for word in words)
    return next(filter(None, by_word), outputs)


def only_output(fitting: Sequence[str]) -> str:
    """The one output that could hold the answer. Several are refused."""
    if len(fitting) > 1:
        raise TrtforgeError(
            f"{len(fitting)} of the model's outputs could hold its answer.",
            "Set " + " or ".join(f"`postprocess: {{output: {n}}}`" for n in fitting) + ".",
        )
    return fitting[0]


def is_texts(value: Any) -> bool:
    """Whether a value is a list of one or more texts."""
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def above_chance(score: float, chance: float) -> float | None:
    """A fraction as a share of the way from `chance` to 1. None if both are nearly 1."""
    if chance > MOST_CHANCE:
        return -1.0 if score < chance - (1 - MOST_CHANCE) else None
    return (score - chance) / (1 - chance)


def softmax(scores: Array, axis: int = -1) -> Array:
    """Probabilities from logits."""
    raised = np.exp(scores - scores.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


def sigmoid(scores: Array) -> Array:
    """A chance from each logit, with no overflow."""
    return np.exp(-np.logaddexp(0, -scores))
