"""Folders of audio clips and tables of numbers, as data for a classifier or a regressor."""

import contextlib
import json

import numpy as np
import pytest
import soundfile
from graphs import convnet, graph, ints, normal
from projects import Project

from trtforge import Predictor, TrtforgeError
from trtforge.cli.predict import predict
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.tasks import task_class

BUNDLE = "models/package/bundles/net_batch_4"
KINDS = ["high", "low"]


def samples(project, part="evaluation"):
    project.stage("probe")
    for stage in ("export", "dataset"):
        project.stage(stage, "net")
    found = SampleSet(project.folder / "models/dataset/net" / part)
    return sorted(found, key=lambda sample: sample.number)


def with_clips(project, name="{kind}/{number}.wav"):
    """Tones of two pitches and three lengths."""
    files = []
    for number in range(12):
        steps = np.arange(4000 + 800 * (number % 3))
        wave = 0.3 * np.sin(steps * [2.0, 0.1][number % 2]) + normal(len(steps), seed=number) / 50
        files.append(
            project.folder / "data/clips" / name.format(kind=KINDS[number % 2], number=number)
        )
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(files[-1], wave, 16_000)
    project.model(data="data/clips")
    return files


def pitch_finder(dims):
    """Neighbouring samples differ more in a high tone, and add up to more in a low one."""
    text = f"""(float[{dims}] wave) => (float[batch, 2] logits) {{
        row = Reshape(wave, shape)  both = Conv(row, w)  sizes = Abs(both)
        mean = ReduceMean<keepdims=0>(sizes, last)  logits = Sub(mean, one) }}"""
    weights = np.float32([[[1, -1]], [[1, 1]]])
    return graph(text, shape=ints(0, 1, -1), w=weights, last=ints(2), one=np.float32(1))


def test_a_waveform_classifier_from_class_folders_to_answers(project):
    files = with_clips(project.give(pitch_finder("batch, samples")))
    project.configure(package={"allow_emulated": True}).model(shapes={"samples": [800, 4000, 5000]})
    assert project.until("package").rows()["fp16", 4]["accuracy"]["top1"]["actual"] == 100
    notes = " ".join(project.read("dataset/net/dataset.json")["notes"])
    assert "cut to 0.312 s, the most that `shapes` allows, in 4 samples" in notes
    with Predictor.load(project.folder / BUNDLE, device="cpu") as predictor:
        assert [answer[0]["label"] for answer in predictor(files)] == KINDS * 6


def test_clips_with_a_metadata_file_and_a_channel_axis(project):
    files = with_clips(project.give(pitch_finder("batch, 1, 4800")), "{number:02}.wav")
    rows = [f"{file.name},{KINDS[number % 2]}" for number, file in enumerate(files)]
    (files[0].parent / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    found = samples(project)
    assert [sample.label for sample in found] == [0, 1] * 6
    assert {sample.arrays["wave"].shape for sample in found} == {(1, 1, 4800)}


@pytest.mark.parametrize(
    ("task", "message"),
    [("classification", "the data is audio, but"), ("segmentation", 'other kinds: ".wav"')],
)
def test_a_model_of_images_is_told_that_the_folder_holds_audio(project, task, message):
    with_clips(project.give(convnet()).model(task=task))
    with pytest.raises(TrtforgeError, match=message):
        samples(project)


@pytest.mark.parametrize("name", ["wav2vec2", "ast"])
def test_an_audio_classifier_of_transformers_answers_as_its_pipeline(project, name):
    import transformers
    from tiny_tasks import LAYERS, SOUND_LAYERS, save_model

    from trtforge.compiler.graph import files
    from trtforge.compiler.graph.session import Session

    if name == "ast":
        sizes = {"max_length": 32, "num_mel_bins": 32}
        config = transformers.ASTConfig(
            problem_type="multi_label_classification", **sizes, **LAYERS
        )
        extractor = transformers.ASTFeatureExtractor(**sizes)
    else:  # Its group norm takes in any padding, unless it is given the mask.
        config = transformers.Wav2Vec2Config(classifier_proj_size=8, **SOUND_LAYERS)
        extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    source = save_model(project.folder, "AudioClassification", config, extractor, classes=KINDS)
    clips = with_clips(project.model(source=f"hf:{source}"))
    samples(project)
    preprocessing = Preprocessing.load(
        folder := project.folder / "models/dataset/net/preprocessing"
    )
    assert bool(preprocessing.mask) == (name == "wav2vec2")
    task = task_class(preprocessing.task)(preprocessing, folder)
    session = Session(files.load(project.folder / "models/export/net" / files.MODEL))
    pipeline = transformers.pipeline("audio-classification", source, device="cpu")
    function = "sigmoid" if name == "ast" else "softmax"
    for clip in clips[:3]:
        (window,) = task.encode(clip, print)
        (ours,) = task.answers([[session(window.arrays)]], [[None]])
        theirs = pipeline(soundfile.read(clip, dtype="float32")[0], function_to_apply=function)
        assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in theirs]


@pytest.mark.parametrize(("kind", "is_given"), [("hubert", True), ("data2vec-audio", False)])
def test_a_model_is_given_a_mask_only_if_padding_then_changes_nothing(kind, is_given):
    import torch
    import transformers
    from tiny_tasks import SOUND_LAYERS

    from trtforge.ingest.sources.hf_audio_mask import give_mask

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SOUND_LAYERS)
    model, clip = transformers.AutoModelForCTC.from_config(config).eval(), torch.randn(1, 6001)
    expected = model(clip).logits
    assert give_mask(model, 16_000) == is_given
    if is_given:
        mask = (torch.arange(9000) < 6001).long()[None]
        found = model(torch.nn.functional.pad(clip, (0, 2999)), attention_mask=mask).logits
    else:
        found = model(clip).logits
    torch.testing.assert_close(found[:, : expected.shape[1]], expected, atol=1e-5, rtol=0)


X, W = normal(16, 3).astype("d").round(3), normal(3, 1, seed=1)
Y = (X @ W).round(3)


def regressor(project, data):
    model = graph("(float[batch, 3] x) => (float[batch, 1] y) { y = MatMul(x, w) }", w=W)
    return project.give(model).model(data=f"data/{data}", task="regression")


def table(header, separator=",", index=False):
    rows = [[n] * index + row for n, row in enumerate(np.hstack([X, Y]).tolist())]
    return "\n".join([header, *(separator.join(map(str, row)) for row in rows)])


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (table("x,y,z,label"), {}),
        (table(",a,b,c,y", index=True), {}),
        ("\ufeffHouses;;;\r\n\r\n" + table("a;b;c;Target", ";").replace(".", ","), {}),
        (table("ID\trooms\tarea\tage\tSale price", "\t", True), {"classes": ["Sale price"]}),
    ],
    ids=["plain", "pandas", "spreadsheet", "named target"],
)
def test_a_table_as_people_save_it(tmp_path, text, keys):
    project = regressor(Project(tmp_path), "rows.csv").model(**keys)
    (project.folder / "data/rows.csv").write_text(text)
    found = samples(project)
    assert np.vstack([sample.arrays["x"] for sample in found]) == pytest.approx(X)
    assert [sample.label for sample in found] == Y.ravel().tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("a,b,c,price"), "4 columns of features"),
        (table("1.5,2,3,4"), "no header row"),
        (table("a,b,c,label") + "\n1,,3,4", 'line 18, has nothing under "b"'),
        (table("a,b,c,label") + '\n1,"1,234",3,4', 'has "1,234" under "b"'),
    ],
    ids=["unknown target", "no header", "missing", "thousands"],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, message):
    project = regressor(Project(tmp_path), "rows.csv")
    (project.folder / "data/rows.csv").write_text(text)
    with pytest.raises(TrtforgeError, match=message):
        samples(project)


def test_a_parquet_table_is_served_by_its_columns_names(project, capsys):
    import pyarrow
    from pyarrow import parquet

    columns = {"target": Y[:, 0], **dict(zip("abc", X.T, strict=True))}
    parquet.write_table(pyarrow.table(columns), project.folder / "data/rows.parquet")
    regressor(project, "rows.parquet").configure(package={"allow_emulated": True}).until("package")
    with Predictor.load(project.folder / BUNDLE, device="cpu") as predictor:
        answers = predictor([X[0], dict(zip("cba", X[1, ::-1], strict=True))])
    assert answers == pytest.approx(Y[:2, 0], abs=1e-3)
    (project.folder / "new.csv").write_text("c,a,b\n{2},{0},{1}\n".format(*X[2]))
    capsys.readouterr()
    with contextlib.chdir(project.folder):
        predict(BUNDLE, ["new.csv"], 5, True, "cpu")
    (printed,) = json.loads(capsys.readouterr().out)["predictions"]
    assert printed["answer"] == pytest.approx(Y[2, 0], abs=1e-3)
