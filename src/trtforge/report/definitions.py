"""What the columns of a model's table mean."""

from trtforge.report.results import Results
from trtforge.report.tables import results_table

RATES = {
    "Items/s": "What a caller gets: raw items read, preprocessed, run and turned into answers, "
    "in a second.",
    "vs library": "Items/s over that of the model's own library, at the same batch size.",
    "GPU ms": "The median time of one batch on the GPU, with no transfers.",
    "Whole ms": "The median time of one batch through every part, with its transfers. It is what "
    "is ranked and charted.",
    "Engine ms": "The GPU time of the engines alone.",
    "End-to-end ms": "The median time of one batch from host arrays to host arrays.",
    "Samples/s": "The model alone, on tensors that are already prepared, in a second.",
}
OTHERS = {
    "Status": "A star marks the recommended engine.",
    "Error": "The relative error against the original, in ONNX Runtime at fp32.",
    "Agreement": "How far the answers are the original's. A tie counts as a miss.",
    "Top-1": "Accuracy on the labels, with its change from the original's in points.",
}


def definitions(results: Results, model: str) -> dict[str, str]:
    """The meaning of each heading in a model's table that needs one, in the table's order."""
    known = RATES | OTHERS
    for row in (row for row in results.results if row.model == model):
        for name, score in row.scores.items():
            if score.is_agreement:
                known[score.heading(name)] = (
                    f"{name}, with the original's answers in place of labels. It is not accuracy."
                )
            else:
                known[name] = "The score, with its change from the original's."
    if (library := results.models[model].library) and library.speeds:
        for heading in ("GPU ms", "Whole ms"):
            known[heading] += " PyTorch's is the best run of the model alone, in eager mode."
        known["Items/s"] += f" PyTorch's is through {results.models[model].library_name}."
    if any(row.modules for row in results.results if row.model == model):
        known["Error"] = "The relative error of the call's results against those in PyTorch."
        known["Whole ms"] = "The median time of the whole call on one batch, with its Python."
        known["Samples/s"] = known["Items/s"] = "Items through the whole call, in a second."
    headings = results_table(results, model).headings
    return {heading: known[heading] for heading in headings if heading in known}
