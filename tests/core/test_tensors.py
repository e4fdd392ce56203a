import ml_dtypes
import numpy as np
import pytest

from trtforge import TrtforgeError
from trtforge.core import tensors
from trtforge.core.batching import Input, Interface, Output
from trtforge.runtime.rows import check_feed, run_in_batches
from trtforge.runtime.tensorrt import library

BYTES_OF_SIX = {
    "FLOAT": 24, "HALF": 12, "BF16": 12, "FP8": 6, "E8M0": 6, "FP4": 3, "INT64": 48, "INT32": 24,
    "INT8": 6, "INT4": 3, "UINT8": 6, "BOOL": 6,
}  # fmt: skip


def test_every_type_of_the_installed_tensorrt_has_its_size():
    names = library.load("tensorrt-rtx").api.DataType.__members__
    sizes = {name: tensors.byte_size(tensors.from_tensorrt(name), (2, 3)) for name in names}
    assert sizes == BYTES_OF_SIX
    assert tensors.byte_size(tensors.from_tensorrt("INT4"), (3,)) == 2


def test_an_unknown_type_is_an_error():
    with pytest.raises(TrtforgeError, match="FP6"):
        tensors.from_tensorrt("FP6")
    with pytest.raises(TrtforgeError, match="float64"):
        tensors.byte_size(np.dtype("float64"), (1,))


@pytest.mark.parametrize("name", BYTES_OF_SIX)
def test_arrays_of_any_layout_survive_the_trip_through_device_bytes(name):
    dtype, random = tensors.from_tensorrt(name), np.random.default_rng(0)
    for _ in range(20):
        shape = tuple(random.integers(0, 4, random.integers(0, 4)))
        values = [1, 2, 4] if name in ("E8M0", "UINT8") else [-4, -1, 0, 3]
        array = np.asarray(random.choice(values, shape)).astype(dtype).T
        memory = np.zeros(tensors.byte_size(dtype, shape) + 3, np.uint8)
        tensors.write_device_bytes(array, dtype, "x", memory)
        assert tensors.read_device_bytes(memory, dtype, array.shape).tolist() == array.tolist()


def test_the_first_4_bit_value_takes_the_low_half_of_a_byte():
    memory = np.zeros(2, np.uint8)
    tensors.write_device_bytes(np.array([1, -2, 7]), np.dtype(ml_dtypes.int4), "x", memory)
    assert memory.tolist() == [0xE1, 0x07]


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([2**40], "int64", "int32"),
        ([-1], "int8", "uint8"),
        ([200], "uint8", "int8"),
        ([0.1], "float64", "float32"),
        ([1.5], "float32", "int64"),
        ([2], "int32", "bool"),
        ([2**24 + 1], "int32", "float32"),
        ([7e4], "float32", "float16"),
        ([np.nan], "float32", "int32"),
        (["1"], "str", "int32"),
    ],
)
def test_a_cast_that_loses_anything_is_refused(values, source, target):
    with pytest.raises(TrtforgeError, match='"ids"'):
        tensors.cast_exactly(np.array(values, source), np.dtype(target), "ids")


def test_a_cast_that_loses_nothing_is_made():
    assert tensors.cast_exactly(np.array([7], "int32"), np.dtype("int64"), "x").dtype == np.int64
    cast = tensors.cast_exactly(np.array([0.5, np.nan, np.inf]), np.dtype("float16"), "x")
    np.testing.assert_array_equal(cast, [0.5, np.nan, np.inf])


def port(axis, *shape):
    return Input(dtype="float32", batch_axis=axis, min_shape=shape, shape=shape, max_shape=shape)


INTERFACE = Interface(
    inputs={"x": port(1, 2, 1), "gain": port(None)},
    outputs={
        "y": Output(batch_axis=1),
        "flat": Output(batch_axis=0),
        "table": Output(batch_axis=None),
    },
    frozen={"length": [5]},
)


def model(feed):
    return {"y": feed["x"] * feed["gain"], "flat": feed["x"].T.ravel(), "table": np.eye(4)}


@pytest.mark.parametrize("sizes", [(1, 1), (4, 4), (2, 5)])
def test_any_number_of_rows_is_padded_and_split_to_fit(sizes):
    def engine(feed):
        assert sizes[0] <= feed["x"].shape[1] <= sizes[1]
        return model(feed)

    for rows in range(1, 13):
        feed = {
            "x": np.arange(2.0 * rows).reshape(2, rows),
            "gain": np.array(3.0),
            "length": np.array([5]),
        }
        result = run_in_batches(engine, feed, check_feed(feed, INTERFACE), INTERFACE, sizes)
        np.testing.assert_equal(result, model(feed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((3, 4))}, r"takes \[2, batch\]"),
        ({"length": np.array([6])}, r"built for \[5\]"),
        ({"z": np.zeros(1)}, 'takes "x", "gain"'),
        ({"x": np.zeros((2, 0))}, "above 0"),
    ],
)
def test_a_feed_that_does_not_suit_the_engine_is_refused(change, message):
    with pytest.raises(TrtforgeError, match=message):
        check_feed({"x": np.zeros((2, 4)), "gain": np.array(1.0)} | change, INTERFACE)


@pytest.mark.parametrize("shape", [(1, 70), (70, 3), (64, 33), (0, 4)])
def test_a_transposed_matrix_is_copied_whole(shape):
    view = np.arange(np.prod(shape), dtype=np.float16).reshape(shape).T
    copy = tensors.contiguous(view)
    assert copy.flags.c_contiguous
    assert np.array_equal(copy, view)
