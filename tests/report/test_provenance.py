"""The report and the bundle say which file was shipped."""

import hashlib

from graphs import mlp, normal
from projects import BUILT

from trtforge.report.regressions import compare
from trtforge.report.results import Results


def test_the_source_is_named_and_a_change_to_it_is_said(project):
    project.configure(**BUILT).give(model := mlp(), x=normal(20, 16)).until("package")
    checksum = hashlib.sha256((project.folder / "data/net.onnx").read_bytes()).hexdigest()
    source = project.read("package/bundles/net_batch_4/bundle.json")["data"]["source"]
    assert (source["name"], source["files"]) == ("data/net.onnx", {"data/net.onnx": checksum})
    for page in ("report.md", "report.html"):
        assert f"(SHA-256 {checksum})" in (project.folder / "reports" / page).read_text().replace(
            "\\", ""
        )
    before = Results.load(project.folder / "reports")
    assert compare(before, before, 0.05).changed_models == []

    model.doc_string = "retrained"
    project.give(model).run()
    now = Results.load(project.folder / "reports")
    assert compare(before, now, 0.05).changed_models == [
        'net: the content of "data/net.onnx" differs.'
    ]
    before.models["net"].source = None
    assert compare(before, now, 0.05).changed_models == [
        "net: its exported graph or weights differ."
    ]
