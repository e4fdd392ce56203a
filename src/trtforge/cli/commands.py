"""The commands. Each imports its work only when it is called."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from trtforge.core.errors import TrtforgeError
from trtforge.core.logs import log, show_progress

Model = Annotated[str, Argument(help="A model's name in params.yaml.")]
Runtime = Annotated[Literal["auto", "tensorrt", "tensorrt-rtx"], Option(help="Which TensorRT.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, help="How many cores to use. [default: all]")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show more of the progress.")]

app = typer.Typer(
    help="Build, validate and benchmark TensorRT engines. Edit params.yaml, then `trtforge run`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"trtforge {metadata.version('trtforge')}")
        raise typer.Exit


def _set_level(quiet: bool, verbose: bool) -> None:
    if quiet and verbose:
        raise TrtforgeError("--quiet and --verbose contradict each other.", "Give one.")
    show_progress("WARNING" if quiet else "DEBUG" if verbose else None)


@app.callback()
def options(
    quiet: Quiet = False,
    verbose: Verbose = False,
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Apply the options that come before any command."""
    _set_level(quiet, verbose)


@app.command()
def init(folder: Annotated[Path, Argument(help="Where to make it.")]) -> None:
    """Make a new project, with git and DVC set up."""
    from trtforge.project.scaffold import init_project

    init_project(folder)
    print(f"Made {folder}. Edit its params.yaml, then `trtforge run` there.")


@app.command()
def run(
    jobs: Jobs = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Use the workers of a scheduler, started here if need be."),
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="With --scheduler: how many workers to wait for.")
    ] = None,
    force: Annotated[bool, Option("--force", "-f", help="Run every stage again.")] = False,
    redo: Annotated[
        list[str] | None, Option(metavar="STAGE", help="Run this stage again; repeatable.")
    ] = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Do what `dvc repro` does, on every core and GPU."""
    from trtforge.project.run.cluster import Cluster
    from trtforge.project.run.command import run_project

    _set_level(quiet, verbose)
    if scheduler and jobs:
        raise TrtforgeError(
            "--jobs is for this machine alone.", "Give it to each `trtforge worker`."
        )
    if workers and not scheduler:
        raise TrtforgeError("--workers goes with --scheduler.", "For this machine, use --jobs.")
    if scheduler:
        from trtforge.project.run.fleet import Fleet

        cluster: Cluster = Fleet(scheduler, workers or 1)
    else:
        cluster = Cluster(jobs)
    try:
        run_project(cluster, force, redo or [])
    except KeyboardInterrupt:
        log.warning("stopped. The stages that had finished are kept.")
        raise typer.Exit(130) from None


@app.command()
def worker(
    address: Annotated[str, Argument(help="The scheduler's HOST:PORT, or tls://HOST:PORT.")],
    jobs: Jobs = None,
    listen: Annotated[
        str | None, Option(metavar="ADDRESS", help="Where the scheduler can reach this worker.")
    ] = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Lend this machine to `trtforge run --scheduler`, until stopped."""
    from trtforge.project.run.worker import lend_machine

    _set_level(quiet, verbose)
    lend_machine(address, jobs, listen)


@app.command()
def upgrade() -> None:
    """Renew this project's dvc.yaml and stages/. Its params.yaml stays as it is."""
    from trtforge.project.scaffold import upgrade_project

    print("\n".join(upgrade_project()) or "The project is up to date.")


@app.command()
def doctor(runtime: Runtime = "auto") -> None:
    """Show what this machine can build and run."""
    from trtforge.cli.doctor import doctor

    doctor(runtime)


@app.command()
def predict(
    model: Annotated[str, Argument(help="A model's name in params.yaml, or a bundle's folder.")],
    files: Annotated[
        list[str],
        Argument(help="Images, videos, audio files or folders; texts; or files of rows or arrays."),
    ],
    top: Annotated[int, Option(min=1, help="How many labels to show.")] = 5,
    as_json: Json = False,
    device: Annotated[str | None, Option(help="A GPU's number, or cpu.")] = None,
    min_score: Annotated[
        float | None, Option(help="Show only the boxes, classes or entities that score this much.")
    ] = None,
    draw: Annotated[
        Path | None, Option(help="Write each image with its answer on it to this folder.")
    ] = None,
) -> None:
    """Give the answers of a bundle, or of a model's recommended engine."""
    from trtforge.cli.predict import predict

    predict(model, files, top, as_json, device, min_score, draw)


@app.command()
def verify(
    bundle: Annotated[Path, Argument(help="A bundle's folder.")],
    device: Annotated[str, Option(help="A GPU's number.")] = "0",
    runs: Annotated[int, Option(min=1, help="How many runs to make under load.")] = 3000,
) -> None:
    """Check that a bundle gives the right outputs on this machine, also on a busy GPU."""
    from trtforge.runtime.checks.verify import verify

    for line in verify(bundle, device, runs):
        print(line, flush=True)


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
