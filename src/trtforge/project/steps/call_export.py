"""For a model with `call`: record the program, and export the modules that it calls."""

from pathlib import Path

from trtforge.core.logs import log
from trtforge.core.records.call import CallSettings
from trtforge.ingest.calls.choose import Chooser
from trtforge.ingest.calls.program import UserProgram


class CallExportSettings(CallSettings):
    """The batch sizes at which the program is recorded, and what bears on its graphs."""

    batch_sizes: list[int]
    keep_in_pytorch: list[str]
    opset: int


def run(settings: CallExportSettings, *, out: Path) -> None:
    """Write the record of the program, and each graph with its recorded inputs."""
    chooser = Chooser(UserProgram(settings), settings.opset, settings.keep_in_pytorch, out)
    program = chooser.choose(settings.batch_sizes)
    program.save(out)
    share = sum(each.time_share for each in program.modules if not each.reason)
    log.info(
        f"Graphs: {', '.join(program.graph_owners)}. They take {share:.0%} of the call's time."
    )
