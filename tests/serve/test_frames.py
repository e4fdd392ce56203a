"""Video files, images on the GPU, and streams whose source is slow."""

import json
import threading
import time

import av
import numpy as np
import pytest
from cuda_on_host import on_host_and_gpu
from served import BUNDLE, like, packaged, photo, scored

import trtforge
from trtforge import Predictor, TrtforgeError
from trtforge.cli.predict import predict
from trtforge.core.logs import log
from trtforge.runtime.gpu import cuda, pixels
from trtforge.runtime.gpu.pixels import GpuImage
from trtforge.serve import video

SIZE, COUNT = (192, 160), 6


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return packaged(tmp_path_factory, "classification")


@pytest.fixture
def predictor(classifier):
    with Predictor.load(classifier / BUNDLE, device="cpu") as loaded:
        yield loaded


def write_video(file, count=COUNT, rotation=0, colorspace=None, size=SIZE, flip=False, **options):
    with av.open(file, "w", options=options) as container:
        stream = container.add_stream("libx264", 25, {"crf": "8"}, width=size[0], height=size[1])
        if rotation or flip:
            stream.set_display_rotation(rotation, hflip=flip)
        if colorspace:
            stream.codec_context.colorspace = colorspace
        for number in range(count):
            frame = av.VideoFrame.from_image(photo(number, size))
            frame = frame.reformat(format="yuv420p", dst_colorspace=colorspace)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def difference(first, second):
    return abs(np.asarray(first).astype(int) - np.asarray(second))


def uploaded(array):
    memory, stream = cuda.DeviceMemory(array.nbytes), pixels.intake(0)
    stream.copy(memory.address, array.ctypes.data, array.nbytes)
    stream.wait()
    return memory


@pytest.mark.parametrize("where", ["cpu", pytest.param(0, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rotation", "colorspace"), [(0, None), (90, 1), (180, None), (-90, None)])
def test_frames_come_in_order_upright_and_in_their_colours(tmp_path, where, rotation, colorspace):
    file = write_video(tmp_path / "a: b#1 é.mp4", rotation=rotation, colorspace=colorspace)
    found = list(trtforge.frames(file, device=where))
    assert [type(frame) for frame in found] == [np.ndarray if where == "cpu" else GpuImage] * COUNT
    for number, frame in enumerate(found):
        assert difference(frame, photo(number, SIZE).rotate(rotation, expand=True)).mean() < 2.5


@pytest.mark.parametrize("where", ["cpu", pytest.param(0, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_video_that_is_stored_mirrored_comes_as_a_player_shows_it(tmp_path, where, rotation):
    file = write_video(tmp_path / "a.mp4", 1, rotation, flip=True)
    (frame,) = trtforge.frames(file, device=where)
    shown = np.asarray(photo(0, SIZE).rotate(rotation, expand=True))[:, ::-1]
    assert difference(frame, shown).mean() < 2.5


def test_what_is_no_video_is_refused_at_once(tmp_path):
    (tmp_path / "text.mp4").write_text("no video")
    (tmp_path / "empty.mp4").touch()
    with av.open(tmp_path / "sound.wav", "w") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), "i2"), "s16", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
    causes = {
        "missing.mp4": "does not exist", "": "is a folder", "text.mp4": "cannot read the video",
        "empty.mp4": "cannot read the video", "sound.wav": "holds no video",
    }  # fmt: skip
    for name, cause in causes.items():
        with pytest.raises(TrtforgeError, match=cause):
            trtforge.frames(tmp_path / name)
    with pytest.raises(TrtforgeError, match="For a camera"):
        trtforge.frames(0)


def test_a_tag_that_is_not_utf8_does_not_matter(tmp_path):
    whole = write_video(file := tmp_path / "a.mp4").read_bytes()
    file.write_bytes(whole.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert file.read_bytes() != whole
    assert len(list(trtforge.frames(file, device="cpu"))) == COUNT


@pytest.mark.parametrize(
    ("name", "has_hole"), [("a.mp4", False), ("a.mkv", False), ("a.mkv", True)]
)
def test_a_video_that_is_cut_short_does_not_pass_for_whole(tmp_path, monkeypatch, name, has_hole):
    monkeypatch.setattr(log, "warning", (said := []).append)
    options = {"movflags": "faststart"} if name == "a.mp4" else {"cluster_time_limit": "100"}
    whole = write_video(file := tmp_path / name, 30, **options).read_bytes()
    assert (len(list(trtforge.frames(file, device="cpu"))), said) == (30, [])
    third = len(whole) // 3
    file.write_bytes(whole[:third] + (bytes(third) + whole[2 * third :] if has_hole else b""))
    found = []
    try:
        found.extend(trtforge.frames(file, device="cpu"))
    except TrtforgeError as error:
        said.append(str(error))
    assert 0 < len(found) < 30
    assert name in said[-1]


def test_a_video_streams_to_the_answers_of_its_frames(predictor, tmp_path):
    file = write_video(tmp_path / "a.mkv")
    expected = predictor([np.asarray(frame) for frame in trtforge.frames(file)])
    assert list(predictor.stream(trtforge.frames(file))) == like(expected)
    assert len(expected) == COUNT


def test_the_command_answers_and_draws_each_frame_and_names_a_bad_video(
    classifier, tmp_path, capsys
):
    file, still = write_video(tmp_path / "clip.MP4"), scored(classifier)[0][0]
    (bad := tmp_path / "bad.mov").write_text("no video")
    with pytest.raises(TrtforgeError, match=r"cannot read the video .*bad\.mov"):
        arguments = list(map(str, (bad, file, still)))
        predict(str(classifier / BUNDLE), arguments, 1, True, "cpu", draw=tmp_path / "drawn")
    broken, *found, last = json.loads(capsys.readouterr().out)["predictions"]
    assert ("error" in broken, last["input"], "frame" in last) == (True, str(still), False)
    assert [(each["input"], each["frame"]) for each in found] == [
        (str(file), n) for n in range(COUNT)
    ]
    assert len({each["top"][0]["confidence"] for each in found}) == COUNT
    pictures = sorted((tmp_path / "drawn/clip").iterdir())
    assert list(map(str, pictures)) == [each["picture"] for each in found]
    write_video(file, 2)
    (tmp_path / "drawn/clip/notes.txt").touch()
    predict(str(classifier / BUNDLE), [str(file)], 1, True, "cpu", draw=tmp_path / "drawn")
    assert [each.stem for each in sorted(pictures[0].parent.iterdir())] == [
        *("000000", "000001", "notes")
    ]


def test_a_video_among_images_is_named(predictor, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "warning", (said := []).append)
    file = write_video(tmp_path / "clip.mkv")
    photo(0, SIZE).save(tmp_path / "still.png")
    predict(str(classifier / BUNDLE), [str(tmp_path)], 1, True, "cpu")
    assert any("clip.mkv" in each for each in said)
    with pytest.raises(TrtforgeError, match=r"trtforge\.frames"):
        predictor([file])


@on_host_and_gpu
@pytest.mark.parametrize(
    ("turns", "colorspace", "color_range"), [(0, 2, 1), (1, 1, 1), (2, 9, 2), (3, 5, 2)]
)
def test_the_gpu_converts_a_decoders_frame_as_ffmpeg_does(device, turns, colorspace, color_range):
    frame = av.VideoFrame.from_image(photo(0, (50, 36))).reformat(format="yuv420p")
    frame.colorspace, frame.color_range = colorspace, color_range
    expected = np.rot90(frame.to_ndarray(format="rgb24"), turns)
    planes = frame.reformat(format="nv12").planes
    memory = [uploaded(np.frombuffer(plane, np.uint8)) for plane in planes]
    places = (memory[0].address, planes[0].line_size, memory[1].address, planes[1].line_size)
    image = GpuImage.empty(*expected.shape[1::-1], device)
    shares = video.LUMA_SHARES.get(colorspace, video.BT601)
    image.fill("convert_nv12", places, 50, 36, turns, *shares, int(color_range == video.FULL_RANGE))
    assert difference(image, expected).max() <= 3


@on_host_and_gpu
def test_pixels_with_any_strides_are_packed(device):
    planar = np.random.default_rng(0).integers(256, size=(3, 20, 31), dtype="u1")
    memory = uploaded(planar)
    for view in (
        planar.transpose(1, 2, 0)[2:, 1::2, ::-1],
        np.broadcast_to(planar[0, ..., None], (20, 31, 3)),
    ):
        image, (height, width) = GpuImage.empty(*view.shape[1::-1], device), view.shape[:2]
        address = memory.address + view.ctypes.data - planar.ctypes.data
        image.fill("pack_pixels", (address, *view.strides), width, height)
        assert np.array_equal(image, view)


def test_an_answer_does_not_wait_for_the_next_item(classifier, predictor):
    (files, expected), answered = scored(classifier), threading.Semaphore(0)

    def source():
        for burst in (files[:1], files[1:4], files[4:10]):
            yield from burst
            assert all(answered.acquire(timeout=30) for _ in burst)

    found = []
    for answer in predictor.stream(source()):
        found.append(answer)
        answered.release()
    assert found == like(expected[:10])


def test_a_stream_that_is_left_stops_reading_its_source(classifier, predictor):
    file, reading = scored(classifier)[0][0], []

    def source():
        while True:
            reading.append(threading.current_thread())
            time.sleep(0.01)
            yield file

    stream = predictor.stream(items := source())
    next(stream)
    stream.close()
    reading[0].join(30)
    assert not reading[0].is_alive()
    assert next(items) == file


def test_closing_the_predictor_ends_a_stream_whose_source_has_stalled(classifier, predictor):
    files, expected = scored(classifier)
    has_stalled, goes_on = threading.Semaphore(0), threading.Semaphore(0)

    def source():
        yield from files[:3]
        has_stalled.release()
        goes_on.acquire(timeout=30)

    stream = predictor.stream(source())
    found = [next(stream)]
    assert has_stalled.acquire(timeout=30)
    predictor.close()
    with pytest.raises(TrtforgeError, match="the predictor is closed"):
        found.extend(stream)
    goes_on.release()
    assert found == like(expected[:3])
