"""The `trtforge` command of `trtforge-serving`, which has only `verify`."""

import argparse
import sys

from trtforge.core.errors import for_users
from trtforge.runtime.checks.load_test import RUNS
from trtforge.runtime.checks.verify import verify


def main() -> None:
    """Parse the command line, and exit with 1 unless the bundle passes."""
    parser = argparse.ArgumentParser("trtforge", description="The serving side of trtforge.")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "verify", help="Check that a bundle gives the right outputs on this machine."
    )
    command.add_argument("bundle", help="A bundle's folder.")
    command.add_argument("--device", default="0", help="A GPU's number.")
    command.add_argument("--runs", type=int, default=RUNS, help="How many runs to make under load.")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        command.error("--runs must be at least 1")
    try:
        for line in verify(arguments.bundle, arguments.device, arguments.runs):
            print(line, flush=True)
    except Exception as error:
        sys.exit(f"error: {for_users(error)}")
