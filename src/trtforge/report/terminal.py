"""The report as the terminal shows it."""

from tabulate import tabulate

from trtforge.report import text
from trtforge.report.results import Results
from trtforge.report.tables import results_table


def show(results: Results) -> None:
    """Print each model's table, with what did not pass and what to ship."""
    print(text.machine(results), *results.notes, sep="\n")
    for model, summary in results.models.items():
        table = results_table(results, model)
        print(f"\n{model}: {text.data(results, model)}\n")
        print(tabulate(table.rows, table.headings, disable_numparse=True), end="\n\n")
        for note in summary.notes:
            print(note)
        for problems in (False, True):
            for cells, remark in text.remarks(results, model, problems):
                print(f"{cells}: {remark}")
        for (name, batch), rows in results.groups().items():
            if name == model:
                engine = next((f" {row.engine}" for row in rows if row.recommended), "")
                print(f"* Batch {batch}: {text.recommendation(rows)}{engine}")
        if serving := text.serving(results, model):
            print(serving)
