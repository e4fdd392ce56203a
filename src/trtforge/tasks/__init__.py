"""What a model is for: how its items become inputs, and how its outputs become answers."""

from typing import TYPE_CHECKING

from trtforge.core.registry import Registry

if TYPE_CHECKING:
    from trtforge.tasks.task import Task

TASKS = Registry["type[Task]"](
    {
        "classification": "trtforge.tasks.classification:Classification",
        "depth": "trtforge.tasks.depth:Depth",
        "detection": "trtforge.tasks.detection:Detection",
        "embedding": "trtforge.tasks.embedding:Embedding",
        "generation": "trtforge.tasks.generation:Generation",
        "image-to-image": "trtforge.tasks.image_to_image:ImageToImage",
        "instance-segmentation": "trtforge.tasks.instances:InstanceSegmentation",
        "multi-label-classification": "trtforge.tasks.multi_label:MultiLabelClassification",
        "oriented-detection": "trtforge.tasks.oriented:OrientedDetection",
        "other": "trtforge.tasks.other:Other",
        "pose": "trtforge.tasks.pose:Pose",
        "question-answering": "trtforge.tasks.question_answering:QuestionAnswering",
        "ranking": "trtforge.tasks.ranking:Ranking",
        "regression": "trtforge.tasks.regression:Regression",
        "segmentation": "trtforge.tasks.segmentation:Segmentation",
        "speech-recognition": "trtforge.tasks.speech_recognition:SpeechRecognition",
        "text-recognition": "trtforge.tasks.text_recognition:TextRecognition",
        "token-classification": "trtforge.tasks.token_classification:TokenClassification",
    }
)
OTHER_NAMES = {
    "segment": "instance-segmentation", "seg": "instance-segmentation", "keypoints": "pose",
    "obb": "oriented-detection", "ocr": "text-recognition", "asr": "speech-recognition",
    "ner": "token-classification", "super-resolution": "image-to-image",
    "upscaling": "image-to-image", "denoising": "image-to-image", "restoration": "image-to-image",
}  # fmt: skip
"""What other tools call a task, where the nearest spelling is that of another task or of none."""
TASK_OF_CLASS_LABELS = "classification"
"""The task of a model that has labels, and names no task and no metric."""
GENERAL_TASKS = ("classification", "embedding", "other")
"""Those that a model can have if neither its source nor its user names one of the others."""


def task_class(name: str | None) -> "type[Task]":
    """The class of a task. A model with no task is `other`."""
    return TASKS.load(name or "other")
