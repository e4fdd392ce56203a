"""The record of how a model's items become inputs, and how its outputs become answers."""

from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field

from trtforge.core.config.data import AudioPreprocess, ImagePreprocess, Range
from trtforge.core.stored import Document

Kind = Literal["image", "text", "audio", "arrays"]
Side = Literal["left", "right"]
MASK = "attention_mask"


class Edges(BaseModel):
    """An image keeps its proportions, and is as large as these allow."""

    shortest: int | None = None
    height: int | None = None
    width: int | None = None
    multiple: int = 1


class TextRules(BaseModel):
    """What a model's library does with a text, beyond what the tokenizer's files say."""

    prompt: str = ""
    """It is put before each text, or before the first of a pair."""
    max_length: int | None = None
    """The number of tokens to which the library cuts a text, though the model may take more."""
    truncation_side: Side = "right"
    padding_side: Side = "right"
    padding_token: int = 0
    pads: bool = True
    """False where any padding changes the model's answer."""
    first_token: str | None = None
    """A prompt that starts with this came from a chat template, and has its special tokens."""
    cleans_up_spaces: bool = False
    """Whether a generated text loses the spaces before punctuation and in contractions."""


class Preprocessing(Document):
    """Saved in one folder with the files of its Hugging Face processor, if it has one."""

    SCHEMA: ClassVar[int] = 5
    FILE: ClassVar[str] = "preprocessing.json"

    kind: Kind
    inputs: list[str]
    sizes: list[Range] = []
    """The input's height and width, or its length."""
    buckets: list[int] = []
    """The lengths to pad to, where they were chosen from the data."""

    image: ImagePreprocess | None = None
    """None where a Hugging Face processor does the work."""
    channels: int = 3
    channels_last: bool = False
    crop_rounds_down: bool = False
    edges: Edges | None = None
    stride: int | None = None
    """An image is letterboxed for the largest input, but padded only to a multiple of this."""
    audio: AudioPreprocess | None = None
    has_channel_axis: bool = False
    """Whether a waveform is `[batch, 1, samples]`."""
    columns: dict[str, list[str]] = {}
    """Where the data was a table: the columns that fill each input, in order."""
    text: TextRules | None = None
    """None before schema 4, where the tokenizer's files decide everything."""
    paired: "Preprocessing | None" = None
    """For a two-tower model: that of its texts. The other fields are then those of its images."""

    task: str | None = None
    classes: list[str] = []
    postprocess: dict[str, Any] = {}
    """The task's `Options`."""
    outputs: dict[str, str] = {}
    """The name of each output that the answers come from, by what it holds."""
    metadata: dict[str, Any] = Field({}, validation_alias=AliasChoices("metadata", "found"))
    """The task's `Metadata`, which schema 2 calls `found`."""

    @property
    def varies(self) -> bool:
        """Whether items may have sizes of their own."""
        return any(span.min < span.max for span in self.sizes)

    def pinned(self, at: str) -> Self:
        """The same, with every item at the `min`, `opt` or `max` size."""
        sizes = [Range.only(getattr(span, at)) for span in self.sizes]
        return self.model_copy(update={"sizes": sizes, "buckets": []})

    @property
    def mask(self) -> str:
        """The input that marks the padding of a text or an audio clip, if there is one."""
        if self.kind == "audio":
            return "".join(self.inputs[1:2])
        return MASK if MASK in self.inputs else ""

    def padded_length(self, length: int) -> int:
        """The next bucket. With none given, those are `opt`, its halves and its doubles.

        With no mask, padding changes the answer, so there is as little as the model allows.
        """
        span, step = self.sizes[0], self.sizes[0].opt
        if not self.mask or (self.text and not self.text.pads):
            return max(length, span.min)
        if self.buckets:
            return next((each for each in self.buckets if each >= length), span.max)
        while step // 2 >= max(length, span.min, 1):
            step //= 2
        while step < length:
            step *= 2
        return min(step, span.max)
