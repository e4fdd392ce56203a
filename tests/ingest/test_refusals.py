"""A model that `hf:` cannot take is told what it is, and the way out."""

import json

import pytest
import transformers
from text_models import save

from trtforge import TrtforgeError
from trtforge.ingest.sources.export import export
from trtforge.ingest.sources.settings import ExportSettings

REFUSED = {
    "Pix2StructForConditionalGeneration": "writes text about an image",
    "BlipForQuestionAnswering": "writes text about an image",
    "Siglip2Model": "takes text and images and the shapes of their patches",
    "FlavaModel": "takes text and images",
    "SamModel": "takes images and points or boxes",
    "ClapModel": "takes text and audio",
    "OwlViTForObjectDetection": "takes text and images",
    "ViltForQuestionAnswering": "takes text and images",
    "LayoutLMForTokenClassification": "takes text and the boxes of its words",
    "TimesformerModel": "takes videos",
    "PatchTSTModel": "takes time series",
    "VitsModel": "makes audio",
    "Wav2Vec2Model": "takes audio and has no head",
}


@pytest.mark.parametrize("architecture", REFUSED)
def test_a_model_of_another_kind_is_refused_before_its_weights_are_read(tmp_path, architecture):
    config = {"model_type": getattr(transformers, architecture).config_class.model_type}
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    words = f"(?s)is a {architecture}, which {REFUSED[architecture]}.*module:function"
    with pytest.raises(TrtforgeError, match=words):
        export(ExportSettings(source=f"hf:{tmp_path}"))


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    save(tmp_path, "BertForSequenceClassification")
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(TrtforgeError, match="has no vocabulary"):
        export(ExportSettings(source=f"hf:{tmp_path}"))
