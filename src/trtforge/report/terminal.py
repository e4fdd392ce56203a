"""The report as the terminal shows it."""

from tabulate import tabulate

from trtforge.report import words
from trtforge.report.results import Results


def show(results: Results) -> None:
    print(words.machine(results))
    for model, summary in results.models.items():
        table = words.table(results, model)
        print(f"\n{model}: {words.data(results, model)}\n")
        print(tabulate(table.rows, table.headings, disable_numparse=True), end="\n\n")
        for note in summary.notes:
            print(note)
        for problems in (False, True):
            for cells, text in words.remarks(results, model, problems):
                print(f"{cells}: {text}")
        for (name, batch), rows in results.groups().items():
            if name == model:
                engine = next((f" {row.engine}" for row in rows if row.recommended), "")
                print(f"* Batch {batch}: {words.recommendation(rows)}{engine}")
        if serving := words.serving(results, model):
            print(serving)
