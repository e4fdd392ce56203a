"""The commands. Each imports its work only when it is called."""

import errno
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from trtforge.errors import FREE_UP, TrtforgeError, brief

Model = Annotated[str, Argument(help="A model's name in params.yaml.")]
Runtime = Annotated[Literal["auto", "tensorrt", "tensorrt-rtx"], Option(help="Which TensorRT.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

app = typer.Typer(
    help="Build, validate and benchmark TensorRT engines. Edit params.yaml, then run `dvc repro`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def init(folder: Annotated[Path, Argument(help="Where to make it.")]) -> None:
    """Make a new project, with git and DVC set up."""
    from trtforge.project.scaffold import init_project

    init_project(folder)
    print(f"Made {folder}. Edit its params.yaml, then run `dvc repro` there.")


@app.command()
def doctor(runtime: Runtime = "auto") -> None:
    """Show what this machine can build and run."""
    from trtforge.cli.doctor import doctor

    doctor(runtime)


@app.command()
def predict(
    model: Model,
    files: Annotated[list[str], Argument(help="Images or folders; or text files, or texts.")],
    top: Annotated[int, Option(min=1, help="How many labels to show.")] = 5,
    as_json: Json = False,
) -> None:
    """Run a model's recommended engine on images or text."""
    from trtforge.cli.predict import predict

    predict(model, files, top, as_json)


@app.command()
def diagnose(
    model: Model,
    precision: str,
    reduce: Annotated[
        Path | None, Option(help="Write the layer at fault, with inputs, to this folder.")
    ] = None,
) -> None:
    """Find the layers that lose the accuracy, and which to keep at higher precision."""
    from trtforge.cli.diagnose import diagnose

    diagnose(model, precision, reduce)


@app.command()
def conformance(
    model: Annotated[
        str | None, Option(help="Test the operators of this model: its name, or an .onnx file.")
    ] = None,
    operator: Annotated[list[str] | None, Option(help="Test this operator; repeatable.")] = None,
    runtime: Runtime = "auto",
    jobs: Annotated[int, Option(min=1, help="How many tests to run at once.")] = 2,
    as_json: Json = False,
) -> None:
    """Put ONNX's single-operator tests through TensorRT. Exits with 1 if any is wrong."""
    from trtforge.cli.conformance import conformance

    raise typer.Exit(min(1, conformance(model, operator or [], runtime, jobs, as_json)))


@app.command()
def compare(
    revision: Annotated[str, Argument(help="A git revision, a DVC experiment or a results file.")],
    latency_noise: Annotated[
        float, Option(min=0, help="By how many percent GPU time may grow.")
    ] = 5.0,
) -> None:
    """Set today's results against earlier ones. Exits with 1 on a regression."""
    from trtforge.cli.compare import compare

    raise typer.Exit(compare(revision, latency_noise / 100))


@app.command(hidden=True)
def stage(script: Path, model: str = "", precision: str = "", batch: int = 0) -> None:
    """Run a stage script. dvc.yaml calls this."""
    from trtforge.project.layout import Cell
    from trtforge.project.stage import run_stage

    run_stage(script, Cell(model, precision, batch))


def main() -> None:
    try:
        app()
    except Exception as error:
        if os.environ.get("TRTFORGE_TRACEBACK"):
            raise
        sys.stdout.flush()
        sys.exit(f"error: {_message(error)}")


def _message(error: Exception) -> str:
    if isinstance(error, TrtforgeError):
        return str(error)
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if full or isinstance(error, MemoryError):
        return f"{brief(error)}\n{FREE_UP}"
    if isinstance(error, OSError):
        return f"{error}"
    return f"{brief(error)}\nThis is a fault in trtforge. Set TRTFORGE_TRACEBACK=1 to see where."
