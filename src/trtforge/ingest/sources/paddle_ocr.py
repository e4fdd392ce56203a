"""What is known of a text recogniser that PaddleOCR exported, beyond its graph."""

from onnx import ModelProto

from trtforge.core.config.data import ImagePreprocess
from trtforge.ingest.sources.exported import ExportInfo

CHARACTERS = "character"
"""The key under which RapidOCR's files hold their dictionary, with a character on each line."""
LINE_HEIGHT, LEAST_WIDTH = 48, 320


def describe(model: ModelProto, info: ExportInfo) -> None:
    """Fill in how a recogniser's lines are prepared, and any dictionary. Other files are left."""
    characters = {each.key: each.value for each in model.metadata_props}.get(CHARACTERS)
    is_paddle = "paddle" in f"{model.producer_name} {model.graph.name}".lower()
    if not ((characters or is_paddle) and _reads_lines(model)):
        return
    info.preprocess = ImagePreprocess(
        channels="bgr", mean=[0.5], std=[0.5], fill=[128], antialias=False
    )
    info.metadata |= {"line_height": LINE_HEIGHT, "least_width": LEAST_WIDTH}
    if characters:
        lines = characters.replace("\r\n", "\n").removesuffix("\n").split("\n")
        info.classes = [[line] for line in lines]


def _reads_lines(model: ModelProto) -> bool:
    """Whether it takes one image, and gives one table of scores for it."""
    weights = {tensor.name for tensor in model.graph.initializer}
    ports = [*(each for each in model.graph.input if each.name not in weights), *model.graph.output]
    return [len(port.type.tensor_type.shape.dim) for port in ports] == [4, 3]
