"""TorchScript files, and outputs that have the names of inputs."""

import numpy as np
import pytest
import torch
from torch.jit._script import script
from torch.jit._trace import trace

from trtforge import TrtforgeError
from trtforge.compiler.graph.session import Session
from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.export import export
from trtforge.ingest.sources.from_module import export_torch
from trtforge.ingest.sources.settings import ExportSettings

INPUTS = {"state": {"shape": ["batch", 4]}, "x": {"shape": ["batch", "steps", 4]}}
SHAPES = {"steps": {"min": 2, "opt": 3, "max": 6}}
FEED = {"x": torch.linspace(-1, 1, 100).view(5, 5, 4), "state": torch.ones(5, 4)}


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(4, 4), torch.nn.Dropout()

    def forward(self, x, state):
        new = self.dropout(self.linear(x)).mean(1) - state
        return {"state": new, "again": new, "x": x}


def check(exported, module):
    found = Session(exported.model)({name: tensor.numpy() for name, tensor in FEED.items()})
    assert list(found) == ["state_output", "again", "x_output"]
    assert 'is now called "state_output"' in exported.info.notes[0]
    for ours, theirs in zip(found.values(), module.eval()(**FEED).values(), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-6)


@pytest.mark.parametrize("name", ["scripted.pt", "traced.torchscript"])
def test_a_torchscript_file_takes_its_inputs_by_name(tmp_path, name):
    module = Cell()
    if name.startswith("scripted"):
        script(module).save(tmp_path / name)
    else:
        trace(module.eval(), tuple(FEED.values()), strict=False).save(tmp_path / name)
    check(export(ExportSettings(source=str(tmp_path / name), inputs=INPUTS, shapes=SHAPES)), module)
    with pytest.raises(TrtforgeError, match='takes "x", "state", and `inputs` has none'):
        export(ExportSettings(source=str(tmp_path / name)))


def test_a_checkpoint_is_not_taken_for_torchscript(tmp_path):
    torch.save(Cell().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(TrtforgeError, match="holds weights, but not the code"):
        find_source(str(tmp_path / "weights.pt"))


def test_a_modules_output_may_have_the_name_of_an_input():
    module = Cell()
    check(export_torch(module, ExportSettings(source="a:b", inputs=INPUTS, shapes=SHAPES)), module)
