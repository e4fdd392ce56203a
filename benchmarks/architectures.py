"""Other architectures for each task, from their configs and with seeded weights.

    python benchmarks/architectures.py [NAME...]

The target: each passes at fp16, and its reference scores within 0.005 of an independent script.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers as hf
from common import Project

from trtforge import TrtforgeError

import independent  # isort: skip - `common` puts it on the path
from tiny_tasks import LAYERS, MAKERS, SOUND_LAYERS  # isort: skip

SQUARE = {"size": {"height": 64, "width": 64}}
EDGES = {"size": {"shortest_edge": 96, "longest_edge": 160}}
DECODER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 6}
DECODER |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


def backbone(first: int, kind: Any = hf.ResNetConfig) -> Any:
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 48, 64, 80], "depths": [1] * 4}
    return kind(out_indices=list(range(first, 5)), **sizes)


def detector(config: Any, processor: Any) -> tuple[str, dict[str, Any]]:
    return "detection", {"config": config, "processor": processor}


def segmenter(config: Any, processor: Any, **head: str) -> tuple[str, dict[str, Any]]:
    return "segmentation", {"config": config, "processor": processor, **head}


CASES = {
    "yolos": lambda: detector(
        hf.YolosConfig(image_size=[96, 160], num_detection_tokens=6, **LAYERS),
        hf.YolosImageProcessor(**EDGES),
    ),
    "rt-detr": lambda: detector(
        hf.RTDetrConfig(
            backbone_config=backbone(2, hf.RTDetrResNetConfig), encoder_in_channels=[48, 64, 80],
            decoder_in_channels=[32] * 3, encoder_hidden_dim=32, **DECODER,
        ),
        hf.RTDetrImageProcessor(**SQUARE),
    ),
    "conditional-detr": lambda: detector(
        hf.ConditionalDetrConfig(backbone_config=backbone(4), **DECODER),
        hf.ConditionalDetrImageProcessor(**EDGES),
    ),
    "deformable-detr": lambda: detector(
        hf.DeformableDetrConfig(backbone_config=backbone(3), num_feature_levels=2, **DECODER),
        hf.DeformableDetrImageProcessor(**EDGES),
    ),
    "mask2former": lambda: segmenter(
        hf.Mask2FormerConfig(
            backbone_config=backbone(1), feature_size=32, mask_feature_size=32, hidden_dim=32,
            encoder_layers=1, decoder_layers=2, num_queries=6, dim_feedforward=32,
        ),
        hf.Mask2FormerImageProcessor(**SQUARE),
        head="UniversalSegmentation",
    ),
    "upernet": lambda: segmenter(
        hf.UperNetConfig(backbone_config=backbone(1), hidden_size=16, use_auxiliary_head=False),
        hf.SegformerImageProcessor(**SQUARE),
    ),
    "dpt": lambda: segmenter(
        hf.DPTConfig(
            image_size=64, backbone_out_indices=[0, 1, 2, 3], neck_hidden_sizes=[16] * 4,
            fusion_hidden_size=16, **LAYERS | {"num_hidden_layers": 4},
        ),
        hf.DPTImageProcessor(**SQUARE),
    ),
    "mobilevit": lambda: segmenter(
        hf.MobileViTConfig(
            image_size=64, hidden_sizes=[16] * 3, neck_hidden_sizes=[16] * 7, output_stride=16,
            aspp_out_channels=16,
        ),
        hf.MobileViTImageProcessor(size={"shortest_edge": 64}, do_center_crop=False),
    ),
    "roberta": lambda: ("entities", {"config": hf.RobertaConfig(pad_token_id=0, **LAYERS)}),
    "modernbert": lambda: ("entities", {"config": hf.ModernBertConfig(pad_token_id=0, **LAYERS)}),
    "deberta": lambda: (
        "answers",
        {"config": hf.DebertaV2Config(
            relative_attention=True, position_buckets=32, pos_att_type=["p2c", "c2p"], **LAYERS
        )},
    ),
    "electra": lambda: ("ranking", {"config": hf.ElectraConfig(**LAYERS)}),
    "hubert": lambda: (
        "speech",
        {"config": hf.HubertConfig(**SOUND_LAYERS), "extractor": hf.Wav2Vec2FeatureExtractor()},
    ),
    "wavlm": lambda: (
        "speech", {"config": hf.WavLMConfig(feat_extract_norm="layer", **SOUND_LAYERS)}
    ),
    "wav2vec2-bert": lambda: (
        "speech",
        {"config": hf.Wav2Vec2BertConfig(**LAYERS), "extractor": hf.SeamlessM4TFeatureExtractor()},
    ),
}  # fmt: skip


def holds(name: str, folder: Path) -> bool:
    task, options = CASES[name]()
    model = MAKERS[task](folder / "data/own", **options)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            row = Project(folder, models={"net": model}, batch_sizes=[2]).run()["fp16", 2]
    except TrtforgeError as error:
        print(f"{name}: {error}")
        return False
    paths = (model[key] for key in ("data", "labels") if key in model)
    theirs = getattr(independent, task)(model["source"].removeprefix("hf:"), *paths)
    pairs = {key: (each["reference"], float(theirs[key])) for key, each in row["scores"].items()}
    print(f"{name}: {row['status']}; the reference and the script {pairs}. {row['reason'] or ''}")
    print(*row["refused"], end="\n" * bool(row["refused"]), flush=True)
    is_near = all(abs(a - b) <= 0.005 for a, b in pairs.values())
    return row["status"] == "passed" and not row["refused"] and is_near


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        held = [holds(name, Path(scratch, name)) for name in sys.argv[1:] or CASES]
    sys.exit(not all(held))
