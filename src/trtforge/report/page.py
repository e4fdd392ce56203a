"""`report.md` and `report.html`."""

import functools
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from trtforge.report import tables, text
from trtforge.report.cards import cards
from trtforge.report.charts import charts
from trtforge.report.definitions import definitions
from trtforge.report.other_machines import Others, side_by_side
from trtforge.report.results import Results
from trtforge.tasks.modalities.drawing import CHANGE_COLOURS

# Only a model's name, which is letters, digits, "_" and "-", is the user's in these commands.
COMMAND = re.compile(
    r"`(trtforge diagnose [\w-]+ \w+(?: --reduce bug)?|trtforge verify|package\.allow_emulated)`"
)


def write_markdown(results: Results, file: Path, beside: Others = ()) -> None:
    """The report as a pull-request comment."""
    environment = _environment(autoescape=False, finalize=_markdown_text)
    page = environment.get_template("report.md").render(results=results, beside=beside)
    file.write_text(page, "utf-8")


def write_html(results: Results, file: Path, beside: Others = ()) -> None:
    """The report as one page that needs no network."""
    template = _environment(autoescape=True).get_template("report.html")
    page = template.render(results=results, beside=beside, charts=charts, plotly=get_plotlyjs())
    file.write_text(page, "utf-8")


@functools.cache
def _environment(**options: Any) -> Environment:
    environment = Environment(
        loader=PackageLoader("trtforge.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,
    )
    environment.globals |= {"text": text, "tables": tables, "side_by_side": side_by_side}
    environment.globals |= {"cards": cards, "definitions": definitions, "colours": CHANGE_COLOURS}
    environment.filters["with_commands"] = _html_with_commands
    return environment


def _html_with_commands(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _markdown_text(value: object) -> str:
    parts = COMMAND.split(" ".join(str(value).split()))
    return "".join(f"`{part}`" if at % 2 else _plain(part) for at, part in enumerate(parts))


def _plain(text: str) -> str:
    """Names from models and data must not become markup, links or mentions."""
    text = re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"@(?! )|(?<=:)/(?=/)|(?<=www)\.", "\u2060\\g<0>\u2060", text)
