"""Cutting an image into tiles, and blending their outputs."""

import numpy as np
import pytest
import torch

from trtforge.core.config.data import Range
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.modalities.sampling import positions, resampled
from trtforge.tasks.modalities.tiles import Tile, align, blended, cut_out, tile_frames


def tiles_of(pixels, frames, change=lambda tile: tile):
    pairs = zip(cut_out(pixels, frames), frames, strict=True)
    return [Tile(change(tile), frame, "bicubic") for tile, frame in pairs]


def whole(tiles, size):
    return np.concatenate([values for _, values in blended(tiles, size)])


def test_any_image_comes_back_whole_from_tiles_that_the_engine_takes():
    random = np.random.default_rng(0)
    for _ in range(150):
        multiple, always_pads = int(random.choice([1, 8, 14, 32])), bool(random.integers(2))
        least = -(-24 // multiple)
        ends = np.sort(random.integers(least, least + 1 + 48 // multiple, (2, 2))) * multiple
        spans = [Range(min=low, opt=low, max=high) for low, high in ends.tolist()]
        size = tuple(random.integers(1, [160, 280]).tolist())
        frames = tile_frames(size, size, spans, multiple, always_pads)
        for side, span in zip(frames[0].input, spans, strict=True):
            assert span.min <= side <= span.max and side % multiple == 0
        assert (len(frames) == 1) == (size <= ends[:, 1]).all()
        pixels = random.random((*size[::-1], 1), "f")
        np.testing.assert_allclose(whole(tiles_of(pixels, frames), size), pixels, atol=1e-6)


def test_tiles_that_disagree_fade_into_each_other():
    size, levels = (700, 500), iter(np.random.default_rng(0).random(99))
    frames = tile_frames(size, size, [Range.only(288)] * 2, 1)
    found = whole(tiles_of(np.ones((500, 700, 1), "f"), frames, lambda t: t * next(levels)), size)
    assert np.ptp(found) > 0.5
    assert max(abs(np.diff(found, axis=axis)).max() for axis in (0, 1)) < np.ptp(found) / 40


def test_tiles_with_scales_of_their_own_are_aligned():
    size, random = (300, 200), np.random.default_rng(0)
    depths = random.random((200, 300, 1), "f") + np.linspace(0, 2, 300, dtype="f")[:, None]
    frames = tile_frames(size, size, [Range.only(96)] * 2, 1)
    tiles = tiles_of(depths, frames, lambda t: t * random.uniform(0.5, 2) + random.normal())
    assert np.corrcoef(whole(tiles, size).ravel(), depths.ravel())[0, 1] < 0.9
    align(tiles, size)
    assert np.corrcoef(whole(tiles, size).ravel(), depths.ravel())[0, 1] > 0.9999


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(50, 31), (7, 5), (20, 13), (1, 40)])
def test_an_output_is_resized_as_pytorch_does(method, size):
    values, frame = torch.rand(13, 20), Frame(size, (40, 26), (40, 26), (0, 0))
    wanted = torch.nn.functional.interpolate(values[None, None], size[::-1], mode=method)[0, 0]
    found = resampled(values.numpy(), positions(frame, 0, 20), positions(frame, 1, 13), method)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
