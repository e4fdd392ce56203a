"""A lowered graph to an engine and its manifest."""

import importlib
import json
import shutil
from importlib import metadata
from pathlib import Path

from trtforge import cache
from trtforge.config.params import allows_tf32
from trtforge.config.settings import BuildStageSettings
from trtforge.engine import runtime
from trtforge.engine.build import Built, build_safely, shapes_for
from trtforge.engine.manifest import ENGINE, Manifest
from trtforge.errors import UnsupportedError
from trtforge.graph import files
from trtforge.steps.records import CHOSEN, LoweredInfo
from trtforge.stored import digest, sha256


def run(stage: BuildStageSettings, model: str, batch: int, *, lowered: Path, out: Path) -> None:
    settings, info = stage.engine, LoweredInfo.load(lowered)
    least, most = info.interface.batch_range(settings.batch_range, batch)
    if stage.search and not info.interface.refusal(batch):
        # Imported by name, so that its code is in the cache key only of the cells that use it.
        tune = importlib.import_module("trtforge.steps.tune")
        tune.choose_graph(stage.search, settings, (least, most), lowered, out / CHOSEN)
        lowered, info = out / CHOSEN, LoweredInfo.load(out / CHOSEN)
    if info.search:
        settings = settings.following(info.search.recipe)
    interface = info.interface
    manifest = Manifest(
        model=model,
        precision=info.precision,
        settings=settings,
        interface=interface,
        batch_range=(least, most),
        shapes=shapes_for(interface, least, most),
        recipe=info.search.recipe if info.search else None,
        tf32=allows_tf32(info.precision),
        environment=runtime.environment_for(settings.target.runtime, allows_tf32(info.precision)),
        input_sha256=_checksums(lowered),
        versions={name: metadata.version(name) for name in ("trtforge", "polygraphy", "onnx")},
        unsupported=info.unsupported or interface.refusal(batch),
    )
    if not manifest.unsupported:
        try:
            built = _build(manifest, lowered / files.MODEL, out / ENGINE)
        except UnsupportedError as error:
            manifest.unsupported = str(error)
        else:
            manifest.build_seconds, manifest.outputs = built.seconds, built.outputs
            for plugin in map(Path, settings.target.plugins):
                shutil.copyfile(plugin, out / plugin.name)
            manifest.sha256 = _checksums(out)
            manifest.engine_bytes = (out / ENGINE).stat().st_size
    manifest.save(out)
    size = (manifest.engine_bytes or 0) / 2**20
    print(manifest.unsupported or f"Built {size:.1f} MiB in {manifest.build_seconds:.1f} s.")


def _checksums(folder: Path) -> dict[str, str]:
    return {file.name: sha256(file) for file in sorted(folder.iterdir()) if file.is_file()}


def _build(manifest: Manifest, graph: Path, engine: Path) -> Built:
    """A dynamic engine is built once, and the cells of its other batch sizes get its bytes."""
    shared = manifest.batch_range[0] < manifest.batch_range[1]
    slot = [str(Path.cwd()), manifest.model, manifest.precision]
    plugins = [sha256(Path(plugin)) for plugin in manifest.settings.target.plugins]
    code = _checksums(Path(runtime.__file__).parent)
    key = digest([manifest.model_dump(mode="json"), plugins, code])
    if shared and (stored := cache.read("dynamic engines", slot)):
        header, serialized = stored.split(b"\n", 1)
        if json.loads(header)["key"] == key:
            engine.write_bytes(serialized)
            return Built.model_validate(json.loads(header)["built"])
    built = build_safely(graph, manifest.shapes, manifest.settings, manifest.tf32, engine)
    if shared:
        header = json.dumps({"key": key, "built": built.model_dump()}).encode()
        cache.write("dynamic engines", slot, header + b"\n" + engine.read_bytes())
    return built
