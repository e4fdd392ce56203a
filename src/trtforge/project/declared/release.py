"""The stages that run once, on the results of all the others."""

from typing import TYPE_CHECKING, Any

from trtforge.project.layout import MODELS, PACKAGE, REPORT_FILES, REPORTS, RESULTS
from trtforge.project.stage import Key, Needs, Stage

if TYPE_CHECKING:
    from trtforge.project.context import Context

REPORTED = ("trtforge", "polygraphy", "onnx", "onnxruntime", "torch")


def _report_key(context: "Context") -> Key:
    from pydantic_core import to_jsonable_python

    from trtforge.core.stored import digest
    from trtforge.project.params.idle_settings import idle_settings
    from trtforge.project.provenance import declared_source
    from trtforge.project.revisions import stored_results
    from trtforge.project.versions import versions

    params = context.params
    others = {name: digest(stored_results(name).model_dump_json()) for name in params.report.beside}
    # The package is withdrawn with the report, so its settings count too.
    notes = idle_settings(params, context.machine)
    own = [params.batch_sizes, params.report, params.gate, params.package, others, notes]
    settings = {
        "models": list(params.models),
        "sources": {model: declared_source(context, model) for model in params.models},
        "precisions": params.precisions,
        "batch_sizes": params.batch_sizes,
        "machine": context.machine,
        "method": params.benchmark,
        "budgets": params.gate,
        "report": params.report,
        "allow_emulated": params.package.allow_emulated,
        "versions": versions(REPORTED),
        "notes": notes,
        "inputs_digest": digest([to_jsonable_python(own), context.earlier_keys]),
    }
    return Key(settings, code=["report/templates/*"])


def _report_arguments(settings: Any) -> dict[str, Any]:
    from trtforge.project import Cell, lineage, provenance, revisions

    lineage.check(settings)
    for model, source in settings.sources.items():
        source.files |= provenance.files_read_by_export(model)
    others = [(name, revisions.stored_results(name)) for name in settings.report.beside]
    return {"folders": Cell, "beside": others}


REPORT = Stage(
    "report",
    "Write the report.",
    over=(),
    also_reads=[RESULTS],
    folder=REPORTS,
    files=REPORT_FILES,
    key=_report_key,
    arguments=_report_arguments,
    needs=Needs.PROJECT,
    seconds=2,
    late_imports=("trtforge.project.lineage",),
)

GATE = Stage(
    "gate",
    "Fail unless there is an engine to ship.",
    over=(),
    reads={"results": REPORT},
    folder=MODELS / "gate",
    key=lambda context: Key({"budgets": context.params.gate}),
    needs=Needs.PROJECT,
    seconds=0.5,
)


def _package_arguments(settings: Any) -> dict[str, Any]:
    from trtforge.project import Cell, current

    current.current_results()  # Run on its own, this stage would package what an edit has outdated.
    return {"folders": Cell}


def _package_key(context: "Context") -> Key:
    models = context.params.models.values()
    # A bundle gets copies of these, for its graph on the CPU.
    operators = [name for model in models for name in model.onnxruntime_ops]
    files = context.files(operators, "an operator library")
    return Key(
        {"package": context.params.package},
        files=files,
        code=["report/package/templates/*.*"],
    )


BUNDLE = Stage(
    "package",
    "Bundle the recommended engines.",
    over=(),
    reads={"results": REPORT, "gate": GATE},
    folder=PACKAGE,
    key=_package_key,
    arguments=_package_arguments,
    needs=Needs.PROJECT,
    seconds=1,
    late_imports=("trtforge.project.current",),
)
