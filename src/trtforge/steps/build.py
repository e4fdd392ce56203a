"""A lowered graph to an engine and its manifest."""

import json
import shutil
from importlib import metadata
from pathlib import Path

from trtforge import cache
from trtforge.config.params import allows_tf32
from trtforge.config.settings import BuildSettings
from trtforge.engine.build import build_safely, shapes_for
from trtforge.engine.manifest import ENGINE, Manifest
from trtforge.engine.runtime import environment_for
from trtforge.errors import UnsupportedError
from trtforge.graph import files
from trtforge.steps.records import LoweredInfo
from trtforge.stored import digest, sha256


def run(settings: BuildSettings, model: str, batch: int, *, lowered: Path, out: Path) -> None:
    info = LoweredInfo.load(lowered)
    interface = info.interface
    least, most = (not interface.only_batch and settings.batch_range) or (batch, batch)
    manifest = Manifest(
        model=model,
        precision=info.precision,
        settings=settings,
        interface=interface,
        batch_range=(least, most),
        shapes=shapes_for(interface, least, most),
        tf32=allows_tf32(info.precision),
        environment=environment_for(settings.target.runtime, allows_tf32(info.precision)),
        input_sha256={file.name: sha256(file) for file in sorted(lowered.iterdir())},
        versions={name: metadata.version(name) for name in ("trtforge", "polygraphy", "onnx")},
        unsupported=info.unsupported or interface.refusal(batch),
    )
    if not manifest.unsupported:
        try:
            manifest.build_seconds = _build(manifest, lowered / files.MODEL, out / ENGINE)
        except UnsupportedError as error:
            manifest.unsupported = str(error)
        else:
            for plugin in map(Path, settings.target.plugins):
                shutil.copyfile(plugin, out / plugin.name)
            manifest.sha256 = {file.name: sha256(file) for file in sorted(out.iterdir())}
            manifest.engine_bytes = (out / ENGINE).stat().st_size
    manifest.save(out)
    size = (manifest.engine_bytes or 0) / 2**20
    print(manifest.unsupported or f"Built {size:.1f} MiB in {manifest.build_seconds:.1f} s.")


def _build(manifest: Manifest, graph: Path, engine: Path) -> float:
    """A dynamic engine is built once, and the cells of its other batch sizes get its bytes."""
    shared = manifest.batch_range[0] < manifest.batch_range[1]
    slot = [str(Path.cwd()), manifest.model, manifest.precision]
    plugins = [sha256(Path(plugin)) for plugin in manifest.settings.target.plugins]
    key = digest([manifest.model_dump(mode="json"), plugins])
    if shared and (stored := cache.read("dynamic engines", slot)):
        header, serialized = stored.split(b"\n", 1)
        if json.loads(header)["key"] == key:
            engine.write_bytes(serialized)
            return json.loads(header)["seconds"]
    seconds = build_safely(graph, manifest.shapes, manifest.settings, manifest.tf32, engine)
    if shared:
        header = json.dumps({"key": key, "seconds": seconds}).encode()
        cache.write("dynamic engines", slot, header + b"\n" + engine.read_bytes())
    return seconds
