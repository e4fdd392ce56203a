"""Small graphs that give an image for an image, and their tasks with no engine."""

import numpy as np
from graphs import graph, normal

from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.tasks import task_class

IMAGE = "float[batch, 3, h, w] x"


def strided(channels=3, upscale=1, image=IMAGE):
    """Half of the input, and a smoother half that needs sides that are multiples of 4."""
    out = channels * upscale**2
    return graph(
        f"""({image}) => (float[batch, {channels}, H, W] y) {{
            coarse = Conv<strides=[4, 4], pads=[1, 1, 1, 1]>(x, down)
            smooth = ConvTranspose<strides=[4, 4]>(coarse, up)
            sharp = Conv(x, half)
            both = Add(sharp, smooth)
            y = DepthToSpace<blocksize={upscale}, mode="CRD">(both) }}""",
        down=abs(normal(4, 3, 5, 5)) / 60,
        up=abs(normal(4, out, 4, 4)) / 8,
        half=np.eye(3, dtype="f")[:channels].repeat(upscale**2, 0)[..., None, None] / 2,
    )


class Program:
    """A project's task on its exported graph, once the data has been read."""

    def __init__(self, project):
        models = project.until("dataset").folder / "models"
        self.preprocessing = Preprocessing.load(models / "dataset/net/preprocessing")
        self.task = task_class(self.preprocessing.task)(self.preprocessing)
        self.session = Session(files.load(models / "export/net" / files.MODEL))
        self.notes = " ".join(project.read("dataset/net/dataset.json")["notes"])

    def __call__(self, image):
        windows = self.task.encode(image, print)
        outputs = [self.session(window.arrays) for window in windows]
        return self.task.decode(outputs, [window.about for window in windows])
