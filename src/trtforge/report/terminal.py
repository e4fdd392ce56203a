"""The report as the terminal shows it."""

from tabulate import tabulate

from trtforge.report import text
from trtforge.report.cards import cards
from trtforge.report.definitions import RATES, definitions
from trtforge.report.results import Results
from trtforge.report.tables import module_table, results_table


def show(results: Results) -> None:
    """Print each model's table and what did not pass, and then what to ship and the verdict."""
    print(f"{text.machine(results)} {text.date(results)}".strip(), *results.notes, sep="\n")
    for model, summary in results.models.items():
        table = results_table(results, model)
        print(f"\n{model}: {text.data(results, model)}\n")
        print(tabulate(table.rows, table.headings, disable_numparse=True), end="\n\n")
        if (modules := module_table(results, model)).rows:
            print(tabulate(modules.rows, modules.headings, disable_numparse=True), end="\n\n")
        for heading, meaning in definitions(results, model).items():
            if heading in RATES:
                print(f"{heading}: {meaning}")
        print("", *summary.notes, sep="\n")
        for problems in (False, True):
            for cells, remark in text.remarks(results, model, problems):
                print(f"{cells}: {remark}")
        print(f"{text.parity(results, model)} {text.untimed_library(results, model)}".strip())
        for line in summary.parity.shown if summary.parity else ():
            print(f"  {_printable(line)}")
        for card in cards(results, model):
            print(f"\n* Batch {card.batch}: {card.best.headline if card.best else 'no engine.'}")
            for said in (*card.facts, *card.cautions, card.best and card.best.engine):
                if said:
                    print(f"  {said}")
        if serving := text.serving(results, model):
            print(f"\n{serving}")
    print(f"\n{text.verdict(results)}. {text.verdict_reason(results)}")


def _printable(line: str) -> str:
    """A user's text may hold characters that a terminal would obey, or would not show."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
