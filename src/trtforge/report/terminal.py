"""The report as the terminal shows it."""

from tabulate import tabulate

from trtforge.report import text
from trtforge.report.results import Results


def show(results: Results) -> None:
    print(text.machine(results))
    for model, summary in results.models.items():
        table = text.table(results, model)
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
