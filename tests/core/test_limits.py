import pytest

from trtforge.evaluate.benchmark.limits import kind_of, least_ms, time_shares
from trtforge.evaluate.benchmark.statistics import Card, Layer, summarize
from trtforge.report.results import Row
from trtforge.report.text import headroom

# NVIDIA's figures for the A100 80GB SXM: 312 TFLOP/s in fp16, and 2,039 GB/s.
A100 = Card(
    compute_capability="8.0",
    multiprocessors=108,
    clock_khz=1_410_000,
    memory_clock_khz=1_593_000,
    memory_bus_bits=5120,
    l2_bytes=40 * 2**20,
)


@pytest.mark.parametrize(
    ("layer_type", "name", "kind"),
    [
        ("kgen", "_gemm_mha_v2_myl0_20", "attention"),
        ("gemm", "encoder.self_mha.out/MatMul_myl0_21", "products"),
        ("runtime_fusion", "__myl_FcAddMulMulMulAddMulTanhAddMulMul_myl0_23", "products"),
        ("correlation", "blocks.0.0.conv_dw/Conv_myl0_2", "products"),
        ("CaskConvolution", "conv1 + relu", "products"),
        ("maxpool", "MaxPool_myl0_4", "norms and pools"),
        ("kgen", "__myl_TranCastMeanSubMulMean_myl0_2", "norms and pools"),
        ("runtime_function", "__myl_Inor_myl0_4", "norms and pools"),
        ("kgen", "__myl_ReshTranReshMove_myl0_93", "copies and casts"),
        ("Reformat", "Reformatting CopyNode for Input Tensor 0", "copies and casts"),
        ("kgen", "__myl_ReshTranMulAdd_myl0_8", "other"),
    ],
)
def test_a_kernel_is_sorted_by_what_it_does(layer_type, name, kind):
    assert kind_of(layer_type, name) == kind


def test_the_limit_is_that_of_the_data_sheet():
    found = least_ms(A100, {"fp16": 312e12 / 2}, 2039e9 + A100.l2_bytes)
    assert found == pytest.approx({"arithmetic": 1000, "memory": 1000}, 1e-3)
    mixed = least_ms(A100, {"int8": 312e12 / 2, "tf32": 312e12 / 2}, 2**20)
    assert mixed == pytest.approx({"arithmetic": 2500, "memory": 0}, 1e-3)
    assert least_ms(A100, {"fp32": 1e9}, 0) == {}
    assert least_ms(A100.model_copy(update={"compute_capability": "99.0"}), {"fp16": 1}, 0) == {}


def test_the_report_names_what_binds_and_the_largest_share_first():
    times = [("other", 1), ("products", 2), ("products", 1), ("", 9)]
    row = Row(model="net", precision="fp16", batch=1, status="passed")
    assert headroom(row) == ""
    row.time_share = time_shares([Layer(name="", input_types="", kind=k, ms=t) for k, t in times])
    row.latency_ms, row.least_ms = summarize([2.0]), {"arithmetic": 0.1, "memory": 0.5}
    assert headroom(row) == (
        "It runs at 25% of the card's limit, by memory. Its time is 75% products, 25% other."
    )
