"""Calibration to 8 bits by NVIDIA ModelOpt, kept quiet and in a folder of its own."""

import contextlib
import io
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.core.errors import UnsupportedError, explained
from trtforge.core.tensors import Arrays

Feeds = Callable[[], Iterator[Arrays]]


def to_eight_bits(model: ModelProto, precision: str, method: str, feeds: Feeds) -> ModelProto:
    """The fp32 graph with calibrated QuantizeLinear and DequantizeLinear nodes."""
    with sandbox(f"ModelOpt cannot quantise the graph to {precision}.") as folder:
        from modelopt.onnx import trt_utils
        from modelopt.onnx.quantization import quantize

        # Where classic TensorRT is installed, ModelOpt would parse the graph with it, which needs
        # a GPU, and move every custom operator to a domain that ONNX Runtime does not have.
        trt_utils.TRT_PYTHON_AVAILABLE = False
        source, result = files.save(model, folder), folder / "quantized.onnx"
        quantize(
            str(source),
            quantize_mode=precision,
            calibration_data_reader=Reader(feeds),
            calibration_method=method,
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",
            disable_mha_qdq=True,
            use_external_data_format=(folder / files.WEIGHTS).stat().st_size > 2**30,
            output_path=str(result),
        )
        return files.load(result)


class Reader:
    """ONNX Runtime's CalibrationDataReader, with the methods that ModelOpt adds."""

    def __init__(self, feeds: Feeds) -> None:
        self._feeds = feeds
        self.rewind()

    def rewind(self) -> None:
        """Start again."""
        self._iterator = self._feeds()

    def get_next(self) -> Arrays | None:
        """The next batch, or None at the end."""
        return next(self._iterator, None)

    def get_first(self) -> Arrays:
        """The first batch, without moving on."""
        return next(self._feeds())


@contextlib.contextmanager
def sandbox(failure: str) -> Iterator[Path]:
    """ModelOpt writes files of fixed names into the working folder."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        explained(failure, "Try another precision.", UnsupportedError),
    ):
        logging.disable(logging.CRITICAL)
        try:
            yield Path(scratch)
        finally:
            logging.disable(logging.NOTSET)
