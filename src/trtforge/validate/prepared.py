"""The prepared graph in fp32, as the reference for what cannot be compared sample by sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtforge.batching import Interface
from trtforge.samples import Infer


@dataclass
class PreparedReference:
    """Most cells never open it, so it imports ONNX only when one does."""

    file: Path
    libraries: Sequence[str]

    def whole(self) -> Infer:
        """At any batch size, with the floats behind discrete outputs as outputs too."""
        from trtforge.graph import discrete_outputs, edit, files, session, widen

        model = widen.widened(files.load(self.file))
        origins = discrete_outputs.find_origins(model).values()
        edit.add_outputs(model, (name for origin in origins for name in origin.tensors))
        return session.Session(model, self.libraries)

    def parts(self, interface: Interface) -> list[Infer]:
        """One for each part of a split model."""
        from trtforge.graph import files, parts, session, widen

        model = widen.widened(files.load(self.file))
        return [
            session.Session(parts.part_graph(model, p), self.libraries) for p in interface.parts
        ]
