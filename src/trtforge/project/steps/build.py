"""A lowered graph to an engine and its manifest."""

from importlib import metadata
from pathlib import Path

from trtforge.compiler.build.program import build_model
from trtforge.compiler.graph import files
from trtforge.core.config.fields import Settings
from trtforge.core.errors import UnsupportedError
from trtforge.core.logs import log
from trtforge.core.precisions import allows_tf32
from trtforge.core.records.hardware import BuildSettings
from trtforge.core.records.lowered import LoweredInfo, graph_folder
from trtforge.core.stored import checksums, copy_files
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt import library
from trtforge.runtime.tensorrt.profiles import shapes_for


class BuildStageSettings(Settings):
    """The builder's settings, and the operator libraries that a host part needs."""

    engine: BuildSettings
    onnxruntime_ops: list[str] = []


def run(
    stage: BuildStageSettings,
    model: str,
    batch: int,
    *,
    lowered: Path,
    out: Path,
    searched: Path,
    dynamic: Path | None,
) -> None:
    """Write the engine, or a manifest that says why there is none.

    `dynamic` may hold the engine of a dynamic profile. It is copied if it serves this batch size.
    """
    if dynamic and (dynamic / Manifest.FILE).exists():
        least, most = Manifest.load(dynamic).batch_range
        if least <= batch <= most:
            return copy_files(dynamic, out)
    lowered = graph_folder(searched, lowered)
    info = LoweredInfo.load(lowered)
    interface, recipe = info.interface.served, info.search.recipe if info.search else None
    settings = stage.engine.at_level(recipe.optimization_level if recipe else None)
    least, most = interface.batch_range(settings.batch_range, batch)
    tf32 = info.tf32 and allows_tf32(info.precision)
    manifest = Manifest(
        model=model,
        precision=info.precision,
        settings=settings,
        interface=interface,
        batch_range=(least, most),
        shapes=shapes_for(interface, least, most),
        recipe=recipe,
        tf32=tf32,
        environment=library.environment_for(settings.target.runtime, tf32),
        input_sha256=checksums(lowered),
        versions={name: metadata.version(name) for name in ("trtforge", "polygraphy", "onnx")},
        unsupported=info.unsupported or interface.refusal(batch),
    )
    if not manifest.unsupported:
        try:
            built = build_model(lowered / files.MODEL, manifest, out)
        except UnsupportedError as error:
            manifest.unsupported = str(error)
            for file in (*out.glob("*.engine"), *out.glob("*.onnx")):
                file.unlink()
        else:
            manifest.build_seconds, manifest.outputs = built.seconds, built.outputs
            manifest.racing_norms = built.racing_norms
            manifest.seal(out, stage.onnxruntime_ops)
    manifest.save(out)
    size = (manifest.engine_bytes or 0) / 2**20
    log.info(manifest.unsupported or f"Built {size:.1f} MiB in {manifest.build_seconds:.1f} s.")
