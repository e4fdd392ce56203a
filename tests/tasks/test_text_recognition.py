import jiwer
import numpy as np
import onnx
import pytest
import tiny_readers as tiny
from PIL import Image
from planting import assert_parts_at, parity, plant
from task_projects import EXAMPLES, TaskProject, assert_ruined, fixtures

from trtforge import Predictor, TrtforgeError
from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.tasks import task_class
from trtforge.tasks.readers.name_lists import characters_of
from trtforge.tasks.text_recognition import alphabet, seams

example, project = fixtures("lines")
BUNDLE = "models/package/bundles/net_batch_2"


def task_with(classes=("<blank>",), widths=(32, 64, 128), resize="letterbox", **options):
    preprocessing = Preprocessing(
        kind="image",
        inputs=["x"],
        sizes=[Range.only(16), Range(**dict(zip(("min", "opt", "max"), widths, strict=True)))],
        image=ImagePreprocess(resize=resize, scale=1, fill=[7]),
        classes=list(classes),
        outputs={"logits": "y"},
        postprocess=options,
    )
    return task_class("text-recognition")(preprocessing)


def test_the_score_is_jiwers(example):
    assert example.answers() == [{"text": text} for text in tiny.WRITTEN]
    assert example.reported == pytest.approx({"cer": jiwer.cer(tiny.LABELS, tiny.WRITTEN)})
    assert "over 3,200 pixels wide, and ran in overlapping windows, in 1 sample" in example.notes
    assert "first token was taken for CTC's blank, and its last for the space" in example.notes


def test_a_bundle_reads_a_line_alike_in_any_batch(example):
    files = sorted((example.data / "lines").glob("*.png"))
    with Predictor.load(example.folder / BUNDLE, device="cpu") as predictor:
        together, alone = predictor(files), [predictor([file])[0] for file in files]
    assert together == alone == [{"text": text} for text in tiny.WRITTEN]


FAULTS = {
    "reversed": lambda y: y[:, ::-1],
    "another character": lambda y: y[..., [0, 2, 1, 3, 4, 5, 6]],
    "no spaces": lambda y: y + y[..., -1:] * np.float32([1, 0, 0, 0, 0, 0, -1]),
    "cut short": lambda y: np.where(
        np.arange(y.shape[1])[:, None] < 80, y, np.eye(7, dtype="f")[0]
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_frames_fails(example, fault):
    def spoil(outputs, feed):
        outputs["y"] = FAULTS[fault](outputs["y"])

    assert_ruined(example.judged(spoil), "cer")


def test_another_layout_with_a_dictionary_file_and_a_fixed_width(project):
    """Its frames come before the batch, its blank is last, and most lines need several windows."""
    model = tiny.ctc_graph(order="2, 0, 1", blank_last=True, channels="rgb", width=100)
    onnx.save(model, project.data / "recogniser.onnx")
    (project.data / "keys.txt").write_text("\r\n".join(tiny.INKS), "utf-8-sig")
    project.model(classes="data/keys.txt").until("prepare").stage("reference", "net")
    assert project.answers() == [{"text": text} for text in tiny.WRITTEN]
    assert "scaled to -1..1" in project.notes
    assert "last token was taken for CTC's blank." in project.notes


def test_shapes_names_the_width_whatever_the_graph_calls_it(project):
    project.model(shapes={"width": {"min": 64, "opt": 128, "max": 256}}).until("dataset", "check")
    port = project.read("dataset/net/dataset.json")["inputs"]["x"]
    assert [port[key][3] for key in ("min_shape", "shape", "max_shape")] == [64, 128, 256]


def test_buckets_leave_few_widths(project):
    assert project.reread(buckets=2).answers() == [{"text": text} for text in tiny.WRITTEN]
    samples = SampleSet(project.folder / "models/dataset/net/own_sizes")
    widths = {each.arrays["x"].shape[3] for each in samples}
    assert (len(widths), max(widths)) == (2, 3200)


def test_wrong_settings_are_refused(project):
    project.refuses("has 7 tokens, and 2 are named", classes=["a", "b"])
    project.refuses("cropping a line would cut off its text", preprocess={"resize": "crop"})


@pytest.mark.parametrize(
    ("size", "widths", "own"),
    [((10, 32), [32], 5), ((101, 32), [50], 50), ((33, 17), [32], 32), ((500, 32), [128] * 3, 250)],
)
def test_a_line_keeps_its_proportions_and_all_of_its_columns(size, widths, own):
    notes = []
    windows = task_with().encode(Image.new("RGB", size, "white"), notes.append)
    assert [each.arrays["x"].shape for each in windows] == [(1, 3, 16, width) for width in widths]
    last = windows[-1].arrays["x"][0, 0, 0].tolist()
    assert windows[-1].about[0] + last.count(255) == own
    assert {*last} <= {255, 7}
    assert len(notes) == (len(widths) > 1)
    assert 7 not in last or not notes


def test_a_line_is_squeezed_only_on_request_and_a_mere_strip_is_refused():
    strip = Image.new("RGB", (2002, 2))
    (window,) = task_with(resize="stretch").encode(strip, pytest.fail)
    assert window.arrays["x"].shape == (1, 3, 16, 64)
    with pytest.raises(TrtforgeError, match="at most 1,000 times as wide"):
        task_with().encode(strip, pytest.fail)


@pytest.mark.parametrize(("in_left", "in_right"), [(11, 4), (12, 3), (12, 4)])
def test_a_character_at_the_seam_is_read_once(in_left, in_right):
    """The windows' frames 12 and 4 are the same place, and are the first past the middle."""
    left, right = np.zeros((2, 16), int)
    left[in_left] = right[in_right] = 5
    line = seams.joined([left, right], [[0, 128], [64, 128]], blank=0)
    assert line[line > 0].tolist() == [5]


def test_a_space_that_two_windows_place_far_apart_is_kept():
    left, right = np.zeros((2, 32), int)
    left[[19, 20, 27, 28]] = right[[3, 4, 5, 12]] = [1, 2, 9, 3]
    line = seams.joined([left, right], [[0, 256], [128, 256]], blank=0)
    assert line[line > 0].tolist() == [1, 2, 9, 3]


def test_text_that_runs_from_right_to_left_is_given_in_reading_order():
    alef, bet = "\N{HEBREW LETTER ALEF}", "\N{HEBREW LETTER BET}"
    task = task_with(["<blank>", "1", "2", "<space>", alef, bet])
    frames = np.eye(6)[[1, 2, 3, 5, 0, 4]][None]
    assert task.decode([{"y": frames}], [[0, 48]]) == {"text": f"{alef}{bet} 12"}


def test_case_and_inner_spaces_count_and_the_code_of_an_accent_or_a_space_does_not():
    answer, label = {"text": " CAF\u00c9  x"}, "Cafe\u0301\u00a0x"
    assert task_with().tally(answer, label).tolist() == [4, 6]
    assert task_with(ignore_case=True).tally(answer, label).tolist() == [1, 6]
    assert task_with().tally(answer, "").tolist() == [7, 0]


@pytest.mark.parametrize(
    ("lines", "characters"),
    [(["|", " ", "a ", "\u3000", ""], ["|", " ", "a", "\u3000"]), (["01 a"], ["0", "1", " ", "a"])],
)
def test_a_dictionary_is_read_as_it_is_written(tmp_path, lines, characters):
    assert characters_of(lines, tmp_path, lambda _: True) == characters


@pytest.mark.parametrize("line", ["", "  ", "# my characters"])
def test_a_line_that_would_shift_a_dictionary_is_refused(tmp_path, line):
    with pytest.raises(TrtforgeError, match="line 2"):
        characters_of(["a", line, "b"], tmp_path, lambda _: True)


def test_an_attention_decoder_is_not_read_as_ctc():
    best = [np.array([1, 2, 2, 3, 0, 0])] * 4
    with pytest.raises(TrtforgeError, match="attention decoder"):
        alphabet.completed(list("abc"), 4, best, pytest.fail)
    assert alphabet.completed(["<blank>", *"abc"], 4, best, pytest.fail) == ["<blank>", *"abc"]


@pytest.fixture(scope="module")
def trocr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trocr")
    project = TaskProject(folder, batch_sizes=[2], package={"allow_emulated": True})
    tiny.save_generator(project.data / "model")
    tiny.write_lines(project.data / "lines", tiny.WRITTEN[:6])
    own = {"source": "hf:data/model", "shapes": {"output": 8}, "labels": "none"}
    return project.configure(models={"net": EXAMPLES["trocr"] | own}).until("package")


@pytest.mark.slow
def test_a_model_that_generates_gives_the_texts_of_transformers(trocr, caplog):
    import transformers as hf

    source, files = trocr.data / "model", sorted((trocr.data / "lines").glob("*.png"))
    pixels = hf.AutoImageProcessor.from_pretrained(source)(
        list(map(Image.open, files)), return_tensors="pt"
    )
    model = hf.VisionEncoderDecoderModel.from_pretrained(source)
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    expected = tokenizer.batch_decode(
        model.generate(**pixels, max_new_tokens=8), skip_special_tokens=True
    )
    assert len(set(expected)) > 2
    with Predictor.load(trocr.folder / BUNDLE, device="cpu") as predictor:
        assert [answer["text"] for answer in predictor(files)] == expected
        assert "".join(predictor.stream_text(files[0])) == expected[0]
    assert "stops after 8 tokens" in caplog.text
    parity = trocr.results()["models"]["net"]["parity"]
    assert (parity["fault"], parity["answers"]) == (None, 3)


@pytest.mark.slow
def test_a_mistake_in_its_pixels_parts_it_from_its_library(trocr, tmp_path):
    assert_parts_at(
        plant(trocr.copy(tmp_path), "image", channels="bgr"), "the order of the colours"
    )


def test_paddleocr_in_transformers_answers_as_it_does_there(tmp_path):
    project = TaskProject(tmp_path)
    tiny.save_recogniser(project.data)
    tiny.write_lines(project.data / "lines", tiny.WRITTEN[:6])
    project.model(source="hf:data/model", data="data/lines", labels="none").until("reference")
    assert len({answer["text"] for answer in project.answers()}) > 3
    found = parity(project)
    assert (found.fault, found.answers) == (None, 9), found.shown
