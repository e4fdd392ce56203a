"""What the libraries of image models share."""

from typing import Any

from PIL import Image

from trtforge.ingest.libraries.library import Library
from trtforge.tasks.modalities.image_files import open_image

MOST_PIXELS_ANSWERED = 8_000_000
"""Large inputs are slow on a CPU, so fewer of them run through the model."""
LEAST_ANSWERS = 3


class ImageLibrary(Library):
    """Takes the upright image that a bundle decodes, and does all the rest itself."""

    mode = "RGB"

    def image(self, item: Any) -> Image.Image:
        """Return a raw item as a Pillow image."""
        image = open_image(item)
        return image if image.mode == self.mode else image.convert(self.mode)

    def affordable_answers(self) -> int:
        """Fewer where the model's input is large."""
        size = max(each.size for each in self.inputs(Image.new("RGB", (640, 480))).values())
        return min(self.most_answers, max(LEAST_ANSWERS, MOST_PIXELS_ANSWERED // size))
