import pytest

from trtforge import TrtforgeError
from trtforge.core.inputs import existing


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("resnet.onx", 'Did you mean "resnet.onnx"?'),
        ("a_b_c_d_e_f_g.onnx", 'The choices are "resnet.onnx".'),
        ("photos", "Run `dvc pull`."),
        ("cat.jpg", "Paths start from the project's folder, and use /."),
    ],
)
def test_a_missing_file_is_offered_only_what_may_be_meant(tmp_path, name, advice):
    for present in ("resnet.onnx", "photos.dvc", "params.yaml"):
        (tmp_path / present).touch()
    with pytest.raises(TrtforgeError) as raised:
        existing(tmp_path / name, "it")
    assert str(raised.value).splitlines()[-1] == advice
