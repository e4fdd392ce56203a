"""Small models that read lines of text, with their data.

The CTC model reads a script of its own, in which each character is a block of one colour.
"""

import numpy as np
import onnx
from graphs import graph
from PIL import Image

HEIGHT, FRAME = 16, 4
INKS = {
    "a": (255, 0, 0), "B": (0, 255, 0), "|": (0, 0, 255), "-": (255, 255, 0),
    "\N{LATIN SMALL LETTER E WITH ACUTE}": (0, 255, 255), " ": (0, 0, 0),
}  # fmt: skip
DICTIONARY = list(INKS)[:-1]
"""As PaddleOCR's, it leaves out the blank and the space."""


def line(text, height=HEIGHT):
    """Each character is a square of its ink, with white on both sides."""
    image = Image.new("RGB", (round(1.5 * height) * len(text) + height // 2, height), "white")
    for at, character in enumerate(text):
        left = round(1.5 * height) * at + height // 2
        image.paste(INKS[character], (left, 0, left + height, height))
    return image


def texts(lengths, seed=0):
    """None starts or ends with a space."""
    random = np.random.default_rng(seed)
    return ["".join(["a", *random.choice(list(INKS), length - 2), "B"]) for length in lengths]


def ctc_graph(order="0, 2, 1", blank_last=False, channels="bgr", width="w"):
    """The probability of each ink in each frame. `order` turns [batch, tokens, frames]."""
    inks = np.float32(list(INKS.values()))[:, :: -1 if channels == "bgr" else 1] / 127.5 - 1
    weights, biases = np.vstack([np.zeros(3), inks]), np.array([2.5, *[0] * len(inks)])
    weights, biases = (np.roll(6 * each, -blank_last, 0).astype("f") for each in (weights, biases))
    return graph(
        f"""(float[n, 3, {HEIGHT}, {width}] x) => (float[?, ?, ?] y) {{
            colours = AveragePool<kernel_shape=[{HEIGHT}, {FRAME}], strides=[1, {FRAME}]>(x)
            logits = Conv(colours, weights, biases)
            probabilities = Softmax<axis=1>(logits)
            frames = Squeeze(probabilities, rows)
            y = Transpose<perm=[{order}]>(frames)
        }}""",
        weights=weights[..., None, None],
        biases=biases,
        rows=np.array([2]),
    )


def write_lines(folder, written, labels=None):
    """The images have three heights."""
    from tiny_tasks import write_table

    folder.mkdir(parents=True)
    names = [f"{number:03}.png" for number in range(len(written))]
    for number, (name, text) in enumerate(zip(names, written, strict=True)):
        line(text, HEIGHT * (1 + number % 3)).save(folder / name)
    rows = zip(names, labels or written, strict=True)
    write_table(folder / "metadata.csv", ["file_name", "text"], rows)
    return folder


WRITTEN = texts([3, 5, 8, 13, 14, 14, 20, 30, 150])
"""The last is wider than an engine takes by default."""
LABELS = [text if number % 3 else f"b{text[1:]}?" for number, text in enumerate(WRITTEN)]


def lines(folder):
    """A CTC model as RapidOCR has them, with its dictionary in the file."""
    model = ctc_graph()
    onnx.helper.set_model_props(model, {"character": "\n".join(DICTIONARY)})
    write_lines(folder / "lines", WRITTEN, LABELS)
    onnx.save(model, folder / "recogniser.onnx")
    return {"source": str(folder / "recogniser.onnx"), "data": str(folder / "lines")}


def save_generator(folder, decoder="trocr", processor=None):
    """An image encoder and a text decoder, as TrOCR is. Like it, it is saved with no pooler."""
    import tiny_generators as tiny
    import torch
    import transformers as hf
    from tiny_tasks import LAYERS

    torch.manual_seed(0)
    sizes = {"gpt2": tiny.SIZES["gpt2"], "bert": LAYERS | {"initializer_range": 0.25}}
    own = sizes.get(decoder, tiny.PAIR | {"decoder_layers": 1})
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(image_size=32, patch_size=8, initializer_range=0.25, **LAYERS),
        hf.AutoConfig.for_model(decoder, **tiny.MARKS | own | {"max_position_embeddings": 64}),
    )
    model = hf.VisionEncoderDecoderModel(config).eval()
    model.generation_config = hf.GenerationConfig(
        eos_token_id=[1, *range(10, 30)], decoder_start_token_id=2, pad_token_id=0, use_cache=False
    )
    model.encoder.pooler = None
    (processor or hf.ViTImageProcessor(size={"height": 32, "width": 32})).save_pretrained(folder)
    return tiny.save(model, folder)


def save_recogniser(folder):
    """PaddleOCR's smallest architecture, made smaller."""
    import transformers as hf
    from tiny_tasks import save_model

    blocks = [[[3, 8, 8, stride, False]] for stride in (1, 1, [2, 1], [2, 1])]
    backbone = hf.PPLCNetV4Config(block_configs=blocks, stem_channels=[3, 8, 8], stem_type="small")
    config = hf.PPOCRV6TinyRecConfig(backbone_config=backbone, hidden_size=16, head_out_channels=27)
    characters = ["blank", *"abcdefghijklmnopqrstuvwxyz"]
    processor = hf.PPOCRV6SmallRecImageProcessor(character_list=characters)
    return save_model(folder, "TextRecognition", config, processor)
