"""What the GPU's way with JPEG files rests on, as far as a CPU can show it."""

import ctypes
import io

import numpy as np
import pytest
from PIL import Image
from projects import command
from served import photo

from trtforge.core.batching import Input
from trtforge.core.config.data import IMAGENET, Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.runtime.gpu import resize
from trtforge.runtime.gpu.kernels import compile_for
from trtforge.serve.gpu_images import style_of
from trtforge.serve.jpeg_files import plain_jpeg
from trtforge.tasks.modalities.image_files import open_image
from trtforge.tasks.modalities.images import ImageEncoder
from trtforge.tasks.modalities.linear_resize import resize_linear

# The kernels' own source, compiled for the host, where a loop takes the place of the threads.
ON_THE_HOST = """#include <math.h>
#define __device__
#define __global__
struct { long x, y; } blockIdx, threadIdx, blockDim = {1, 1};
#include "kernels.cu"
extern "C" void run(DeviceImage* p, int* w, const unsigned* values, void* input, Long* n) {
    for (blockIdx.x = 0; blockIdx.x < n[0] + n[1] + 9; blockIdx.x++) weigh(p, w, n[0], n[1], n[2]);
    for (blockIdx.x = 0; blockIdx.x < n[0] * n[1] + 9; blockIdx.x++)
        resize(p, w, n[0], n[1], values, input, n[3], n[4], n[5], n[6], n[2]);
}"""


def saved(picture, kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "kernels.cu").write_text(resize.SOURCE)
    (folder / "host.cpp").write_text(ON_THE_HOST)
    done = command("g++", "-shared", "-fPIC", "-ffp-contract=off", "host.cpp", cwd=folder)
    assert done.returncode == 0, done.stdout
    return ctypes.CDLL(folder / "a.out")


@pytest.mark.parametrize("interpolation", list(resize.REACH))
@pytest.mark.parametrize(
    ("keys", "last", "dtype"),
    [
        ({"resize": "crop", "crop_fraction": 0.875}, False, "float32"),
        ({"resize": "letterbox", "channels": "bgr"}, True, "float16"),
        ({"resize": "stretch", "scale": 1, "mean": [0], "std": [1]}, False, "uint8"),
    ],
)
def test_the_kernels_give_the_cpus_input_bit_for_bit(kernels, interpolation, keys, last, dtype):
    if interpolation == resize.NO_ANTIALIAS:
        keys = keys | {"interpolation": "bilinear", "antialias": False}
    image = IMAGENET.model_copy(update={"interpolation": interpolation, **keys})
    sizes, shape = [Range.only(24), Range.only(33)], (1, 24, 33, 3) if last else (1, 3, 24, 33)
    preprocessing = Preprocessing(
        kind="image", inputs=["x"], sizes=sizes, image=image, channels_last=last
    )
    port = Input(dtype=dtype, batch_axis=0, min_shape=shape, shape=shape, max_shape=shape)
    style, reach, random = (
        style_of(preprocessing, port),
        resize.REACH[interpolation],
        np.random.default_rng(0),
    )
    for orientation, stored in enumerate([(33, 24), *random.integers(9, 300, (7, 2)).tolist()], 1):
        if keys["resize"] == "stretch":  # Pillow may take a tall picture's columns first.
            stored = sorted(stored, reverse=orientation <= 4)
        pixels = random.integers(256, size=(*stored[::-1], 3), dtype="u1")
        upright = open_image(saved(Image.fromarray(pixels), "PNG", orientation))
        window = ImageEncoder(preprocessing, None).window(upright, lambda _: None)
        placed = window.about.size, window.about.corner, range(1, 3)
        picture = resize.DeviceImage(pixels.ctypes.data, stored, orientation, *placed)
        records, count = resize.describe([picture], reach, 33, 24)
        batch, weights = np.zeros((4, *shape[1:]), dtype), np.zeros(count, np.int32)
        numbers = np.array([33, 24, reach, batch.itemsize, last, style.is_bgr, style.fill])
        arrays = records, weights, resize.value_bits(style.values), batch, numbers
        kernels.run(*(ctypes.c_void_p(each.ctypes.data) for each in arrays))
        assert np.array_equal(batch[1:3], port.typed(window.arrays["x"]).repeat(2, 0))
        assert not batch[::3].any()


def test_with_no_antialiasing_the_pixels_are_opencvs():
    import cv2

    random = np.random.default_rng(0)
    for old, new in [((64, 48), (32, 24)), *random.integers(1, 200, (40, 2, 2)).tolist()]:
        pixels = random.integers(256, size=(*old[::-1], 3), dtype="u1")
        assert np.array_equal(resize_linear(pixels, tuple(new)), cv2.resize(pixels, new))


def test_the_kernels_compile_for_a_gpu():
    assert compile_for(resize.SOURCE, "8.6").startswith(b"\x7fELF")


def test_a_jpeg_file_of_any_length_is_read_whole(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (1200, 1200, 3), "u1")
    for side in (64, 1200):
        Image.fromarray(noise[:side, :side]).save(file := tmp_path / "a.jpg", quality=95)
        assert plain_jpeg(file).content == file.read_bytes()
    assert file.stat().st_size > 2**20
    assert plain_jpeg(tmp_path) is None


def test_only_plain_jpeg_files_go_to_the_gpu(tmp_path):
    picture = photo(0, (64, 48))
    whole = saved(picture)
    (tmp_path / "a.jpg").write_bytes(whole)
    plain = [whole, tmp_path / "a.jpg", saved(picture.convert("L")), saved(picture, subsampling=0)]
    assert [plain_jpeg(each)[1:] for each in plain] == [(64, 48, 1)] * 4
    assert [plain_jpeg(saved(picture, orientation=n)).orientation for n in (3, 6, 9)] == [3, 6, 1]
    others = [
        saved(picture, "PNG"), saved(picture, progressive=True), saved(picture.convert("CMYK")),
        saved(picture, keep_rgb=True), whole[:-40], whole[:100], b"", tmp_path, "missing.jpg", 7,
        *(whole.replace(table, b"\xff\xe5", 1) for table in (b"\xff\xdb", b"\xff\xc4")),
    ]  # fmt: skip
    assert [plain_jpeg(each) for each in others] == [None] * len(others)
