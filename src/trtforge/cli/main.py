"""The entry point of the `trtforge` command."""

import gc
import os
import sys

from trtforge.core.errors import for_users

# Most of a short command is importing, which makes many objects and next to no garbage.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    """Run the `trtforge` command, and print any error as a message with no traceback."""
    # ONNX Runtime's telemetry keeps a thread, whose locks a fork could copy while they are held.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        if sys.argv[1:2] == ["stage"]:
            from trtforge.cli.stage import stage

            stage(sys.argv[2:])
        else:
            from trtforge.cli.commands import app

            app()
    except Exception as error:
        if os.environ.get("TRTFORGE_TRACEBACK"):
            raise
        sys.stdout.flush()
        sys.exit(f"error: {for_users(error)}")
    finally:
        gc.freeze()  # Python would otherwise search all objects for garbage as it ends.
