"""Settling how answers are read, for the tasks whose data the usual readers give."""

from collections.abc import Iterable
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample
from trtforge.ingest.datasets.reader import Context, Reader
from trtforge.tasks import task_class
from trtforge.tasks.task import Task


def parse_labels(context: Context, reader: Reader, samples: Iterable[Sample]) -> None:
    """Have the task say what the written labels mean, for which it sees one sample's outputs."""
    task = _open_task(context, reader, context.task)
    outputs = context.run(next(iter(samples)).arrays, reader.batch_axes)
    reader.meanings = task.parse_labels(context.written_labels, outputs, context.note)
    reader.classes = [[name] for name in task.preprocessing.classes]


def settle_answers(
    context: Context, reader: Reader, name: str | None, samples: Iterable[Sample]
) -> None:
    """Decide from all samples what the outputs hold, and keep that in the reader's record.

    Arrays need no preprocessing, so they get a record only if their task has something to keep.
    """
    kind = task_class(name)
    if idle := [
        key for key in context.settings.postprocess if key not in kind.Options.model_fields
    ]:
        raise TrtforgeError(
            f"`postprocess.{idle[0]}` would have no effect on a model with no task.",
            "Remove it, or set `task`.",
        )
    if kind.has_class_labels or kind.parses_labels:
        task = _open_task(context, reader, name)
        task.inspect(context.run(sample.arrays, reader.batch_axes) for sample in samples)
        task.record_findings()


def _open_task(context: Context, reader: Reader, name: str | None) -> Task:
    record = reader.preprocessing or Preprocessing(kind="arrays", inputs=list(context.inputs))
    record.task, record.classes = name, [names[0] for names in reader.classes or context.classes]
    record.postprocess = dict(context.settings.postprocess)
    record.metadata = dict(context.info.metadata)
    reader.preprocessing = record
    return task_class(name)(record, Path())
