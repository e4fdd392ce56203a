"""Recording a program, and choosing which of its modules become graphs."""

import itertools
import json

import numpy as np
import pytest
import tiny_programs as tiny
import torch
from torch import nn

from trtforge import TrtforgeError
from trtforge.ingest.calls import choose, record
from trtforge.ingest.calls.items import read_items
from trtforge.ingest.calls.sizes import thinned
from trtforge.serve.calls.apply import check_weights
from trtforge.serve.calls.modules import settings_checksums


class Outer(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.inner, self.work = nn.Linear(4, 4), work

    def forward(self, x, *others):
        return self.work(self, x, *others)


def rows(*counts):
    return [torch.randn(count, 4) for count in counts]


def each(model, items):
    return [model(item) for item in items]


def reasons(program):
    return {module.title: module.reason for module in program.modules}


def remember_the_first(self, x):
    self.first = getattr(self, "first", x)
    return self.inner(x) + self.first


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda self, x: self.inner(x) if x.sum() > 0 else -self.inner(x), "cannot export"),
        (lambda self, x: self.inner(x) + 1e-6 * torch.randn(4), "draws random numbers"),
        (lambda self, x: self.inner(x.relu_()), "changes its arguments"),
        (lambda self, x: self.inner(x).numpy(), "returns what no engine can"),
        (remember_the_first, "other outputs than PyTorch"),
    ],
)
def test_a_module_that_no_graph_can_stand_for_gives_way_to_its_children(work, reason, tmp_path):
    found = reasons(tiny.chosen(Outer(work), each, rows(2, 2, 2), tmp_path)[1])
    assert reason in found["model"]
    assert found["inner"] is None


def test_a_module_in_half_precision_is_exported_in_fp32_and_keeps_its_types(tmp_path):
    model = tiny.Denoiser("cpu", torch.float16)
    (module,) = tiny.chosen(model, tiny.denoise, tiny.noisy_rows()[:2], tmp_path)[1].modules
    assert [[*graph.outputs.values()] for graph in module.graphs] == [["float16"], ["float16"] * 2]


def test_a_large_module_keeps_few_calls_with_the_extreme_sizes_among_them():
    calls = [record.Kept(None, ((size, 4),), 0, 0) for size in (5, 6, 2, 6, 5, 9, 7)]
    assert [call.shapes[0][0] for call in thinned(calls, 2)] == [5, 2, 9]
    assert len(thinned(calls, 5)) == 5


def test_a_weight_that_is_worked_out_anew_in_each_call_is_no_state(tmp_path):
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)))
    program = tiny.chosen(model, each, rows(2, 2), tmp_path)[1]
    assert reasons(program) == {"model": None}
    model[0].weight = torch.zeros(4, 4)
    assert settings_checksums(model.eval()) in program.modules[0].settings


def test_a_recurrent_layer_takes_any_number_of_steps(tmp_path):
    (module,) = tiny.chosen(nn.GRU(4, 4), each, [x[:, None] for x in rows(2, 5)], tmp_path)[
        1
    ].modules
    assert [graph.arguments[0].max_shape for graph in module.graphs] == [(5, 1, 4)]


def test_a_method_that_uses_many_weights_is_chosen_however_little_time_it_takes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(choose, "LEAST_TIME", 2)
    items = list(torch.randn(2, 1, 3, 8, 8))
    program = tiny.chosen(tiny.Finder(), lambda m, xs: map(m.locate, xs), items, tmp_path)[1]
    assert reasons(program) == {"model.locate": None}


def test_the_buffers_of_an_engine_count_as_its_weights(tmp_path):
    program = tiny.chosen(model := nn.BatchNorm1d(4), each, rows(2, 2), tmp_path)[1]
    check_weights(program, model)
    model.running_mean += 1
    with pytest.raises(TrtforgeError, match=r'other weights.*"running_mean"'):
        check_weights(program, model)


def test_state_between_calls_stays_in_python(tmp_path):
    program = tiny.chosen(tiny.Stream(), tiny.listen, tiny.frames(), tmp_path)[1]
    assert reasons(program) == {"model": "It keeps state between calls.", "cell": None}


def test_a_branch_on_a_size_that_no_item_has_is_not_exported_away(tmp_path):
    model = Outer(lambda self, x: self.inner(x) * (2 if x.shape[0] == 3 else 1))
    (module,) = tiny.chosen(model, each, rows(2, 2, 4, 4), tmp_path)[1].modules
    shapes = [(g.arguments[0].min_shape, g.arguments[0].max_shape) for g in module.graphs]
    assert shapes == [((2, 4), (2, 4)), ((4, 4), (4, 4))]


def test_a_number_that_varies_becomes_an_input_and_one_that_does_not_a_constant(tmp_path):
    def call(model, items):
        return [model(item, time, 3) for time, item in zip(times, items, strict=False)]

    times = itertools.count(0.5)
    model = Outer(lambda self, x, time, power: self.inner(x * time) ** power)
    (module,) = tiny.chosen(model, call, rows(2, 2, 2), tmp_path)[1].modules
    assert [each.value for each in module.graphs[0].arguments] == [None, None, 3]


def test_a_program_with_nothing_to_build_is_refused_with_the_reasons(tmp_path):
    with pytest.raises(TrtforgeError, match=r"(?s)no module.*inner: `keep_in_pytorch` names it"):
        tiny.chosen(Outer(lambda self, x: self.inner(x)), each, rows(2, 2), tmp_path, ["inn*"])
    with pytest.raises(TrtforgeError, match="one result on all items"):
        tiny.chosen(nn.Linear(4, 4), each, rows(2) * 3, tmp_path)
    with pytest.raises(TrtforgeError, match="returned dict for 1 items"):
        tiny.chosen(nn.Linear(4, 4), lambda *_: {"a": 1}, rows(2, 2), tmp_path)


def test_only_so_many_calls_are_kept_and_the_extreme_sizes_are_among_them(tmp_path):
    form = record.Form(None, ["x"])
    for number, size in enumerate([*range(50, 90), *range(50, 90), *range(50, 90), 3, 200]):
        form.add([torch.zeros(size)], tmp_path / str(number), number)
    assert len(list(tmp_path.iterdir())) == len(form.kept) <= 90
    assert {((3,),), ((200,),)} <= {call.sizes for call in form.kept}


@pytest.mark.parametrize(
    ("name", "content", "items"),
    [
        ("a.csv", '\ufeffprompt\r\n"a cat, grey"\r\na dog\r\n', ["a cat, grey", "a dog"]),
        ("a.csv", "File Name;x\na.png;1\n", [{"File Name": "a.png", "x": "1"}]),
        ("a.txt", "a cat\n\na dog\n", ["a cat", "a dog"]),
        ("a.jsonl", json.dumps({"a": [1, 2], "b": None}), [{"a": [1, 2], "b": None}]),
    ],
)
def test_items_come_from_files(name, content, items, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert list(read_items(str(tmp_path / name))) == items


def test_items_come_from_arrays_and_folders(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[3, 4])
    assert [item["y"] for item in read_items(str(tmp_path / "a.npz"))] == [3, 4]
    assert list(read_items(str(tmp_path))) == [str(tmp_path / "a.npz")]
