"""Which way transformers, or sentence-transformers, runs an `hf:` model."""

from typing import Any

from trtforge.ingest.libraries import (
    hf_audio,
    hf_dense,
    hf_generation,
    hf_images,
    hf_instances,
    hf_lines,
    hf_poses,
    hf_texts,
    hf_towers,
)
from trtforge.ingest.libraries.library import Library, Request
from trtforge.ingest.sources import hf_loading
from trtforge.ingest.sources.hf_heads import has_two_towers

# By the model's main input, and then by how the name of its class ends.
HEADS: dict[str, dict[str, Any]] = {
    "input_ids": {
        "ForSequenceClassification": hf_texts.Classifier,
        "ForTokenClassification": hf_texts.Tagger,
        "ForQuestionAnswering": hf_texts.Reader,
        "ForQuestionAnsweringSimple": hf_texts.Reader,
        "": hf_texts.Encoder,
    },
    "pixel_values": {
        "ForImageClassification": hf_images.Classifier,
        "ForObjectDetection": hf_images.Detector,
        "ForDepthEstimation": hf_dense.DepthEstimator,
        "ForImageSuperResolution": hf_dense.Upscaler,
        "ForPoseEstimation": hf_poses.Poser,
        "ForTextRecognition": hf_lines.LineReader,
        "Segmentation": hf_images.Segmenter,
        "": hf_images.Encoder,
    },
}
AUDIO_HEADS: dict[str, Any] = {"ForCTC": hf_audio.Transcriber, "": hf_audio.Classifier}


def open_hf(request: Request) -> Library:
    """Return the model in the library that its users call."""
    if hf_loading.is_sentence_transformer(request.source):
        return hf_texts.SentenceEncoder(request)
    if hf_loading.is_cross_encoder(request.source):
        return hf_texts.CrossEncoder(request)
    model = hf_loading.load_model(request.source)
    if model.can_generate():
        return hf_generation.open_generating(request, model)
    if has_two_towers(type(model)):
        return hf_towers.TwoTowers(request, model)
    if request.info.task == "instance-segmentation":
        has_boxes = "most_boxes" in request.info.metadata
        return (hf_instances.BoxQueries if has_boxes else hf_instances.MaskQueries)(request, model)
    heads = HEADS.get(model.main_input_name, AUDIO_HEADS)
    kind = next(kind for end, kind in heads.items() if type(model).__name__.endswith(end))
    return kind(request, model)
