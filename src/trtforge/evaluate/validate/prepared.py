"""The prepared graph in fp32, as the reference for what cannot be compared sample by sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtforge.core.batching import Interface, Part
from trtforge.core.samples import Infer
from trtforge.evaluate.validate.ties import Ties, Witness
from trtforge.runtime.program import driven


@dataclass
class PreparedReference:
    """Most cells never open it, so it imports ONNX only when one does."""

    file: Path
    libraries: Sequence[str]

    def whole(self, interface: Interface) -> Infer:
        """At any batch size, with the floats behind discrete outputs as outputs too."""
        from trtforge.compiler.graph import discrete_outputs, edit, files, session, widen

        model = widen.widened(files.load(self.file))
        origins = discrete_outputs.find_origins(model).values()
        edit.add_outputs(model, (name for origin in origins for name in origin.tensors))
        return driven(interface, session.Session(model, self.libraries))

    def ties(self, witness: Witness) -> Ties | None:
        """With the choices that a witness reports. None if no choice is hidden in the graph."""
        from trtforge.compiler.graph import choices, files, session, widen

        model = widen.widened(files.load(self.file))
        if not (found := choices.find_choices(model)):
            return None
        given = choices.with_given_choices(model, found)
        return Ties(found, session.Session(given, self.libraries), witness)

    def parts(self, interface: Interface) -> list[Infer]:
        """One for each part of a split model."""
        from trtforge.compiler.graph import files, instructions, parts, session, widen

        model = widen.widened(files.load(self.file))

        def opened(part: Part) -> Infer:
            # The time that a session takes to open grows with the square of its graph's size.
            pieces = (parts.part_graph(model, each) for each in parts.branches(model, part))
            pieces = (instructions.as_kernels_round(piece, part) for piece in pieces)
            sessions = [session.Session(piece, self.libraries) for piece in pieces]
            return lambda feed: {name: a for each in sessions for name, a in each(feed).items()}

        return list(map(opened, interface.parts))
