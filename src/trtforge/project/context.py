"""What a stage's declaration may look at to make its key."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtforge import tasks
from trtforge.core.config.budgets import Budget, limits_for
from trtforge.core.config.limits import ScoreLimits, Tolerance
from trtforge.core.config.recipe import RECIPE_PRECISIONS
from trtforge.core.inputs import existing, existing_file
from trtforge.core.records.hardware import Machine, Target
from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.source import Source
from trtforge.project.checksums import Checksums
from trtforge.project.params.schema import Model, Params
from trtforge.project.stage import Place
from trtforge.project.user_code import outside_code, project_modules


@dataclass
class Context:
    """The parameters, the machine and the files, for the key of one cell."""

    params: Params
    machine: Machine
    checksums: Checksums
    at: Place
    earlier_keys: dict[str, Any]
    """The keys of the stages declared before this one, by file."""
    functions: dict[str, Any] = field(default_factory=dict)
    """What the key holds of each function that `code` has been asked about."""

    @property
    def model(self) -> Model:
        """This cell's block of `params.yaml`."""
        return self.params.models[self.at.model]

    @property
    def precision(self) -> str:
        """This cell's precision in lower case, however the user spelled it."""
        return self.at.precision.lower()

    @property
    def operators(self) -> dict[str, str]:
        """The checksums of the model's ONNX Runtime libraries."""
        return self.files(self.model.onnxruntime_ops, "an operator library")

    @property
    def plugins(self) -> dict[str, str]:
        """The checksums of the model's TensorRT plugins."""
        return self.files(self.model.plugins, "a plugin library")

    @property
    def graph(self) -> dict[str, Any]:
        """The settings of any stage that runs the graph in ONNX Runtime."""
        return {"onnxruntime_ops": list(self.operators)}

    @property
    def target(self) -> Target:
        """The runtime, GPU and plugins that the model's engines are built with."""
        return self.machine.target(list(self.plugins))

    @property
    def tolerance(self) -> Tolerance:
        """The limits for this model at this precision."""
        tolerance = self._tolerance(None)
        if self.precision == "auto":
            tolerance.by_recipe = {built: self._tolerance(built) for built in RECIPE_PRECISIONS}
        return tolerance

    @property
    def has_budget(self) -> bool:
        """Whether the user has set any accuracy limit for this model and precision."""
        budgets = (*self._budgets(), *self.model.outputs.values())
        return bool(self.model.scores) or any(each != Budget() for each in budgets)

    @property
    def asked(self) -> list[dict[str, Any]]:
        """The path in `params.yaml` of each limit that the user has set."""
        for_precision, for_model = self._budgets()
        blocks: list[tuple[str, Budget, dict[str, Any]]] = [
            (
                f"validate.tolerances.{self.precision}",
                for_precision,
                {"shared": len(self.params.models) > 1},
            ),
            ("accuracy", for_model, {}),
            *(
                (f"outputs.{name}", each, {"output": name})
                for name, each in self.model.outputs.items()
            ),
        ]
        return [
            {"path": f"{path}.{key}", "key": key, **more}
            for path, budget, more in blocks
            for key in budget.model_dump(exclude_none=True)
        ] + [{"path": f"scores.{name}", "key": "score"} for name in self.model.scores]

    @property
    def source(self) -> Source:
        """The source that the model comes from."""
        return find_source(self.model.source)

    @property
    def possible_tasks(self) -> Sequence[str]:
        """The user's task, or else those that the source may turn out to have."""
        return [self.model.task] if self.model.task else self.source.tasks

    @property
    def task_code(self) -> list[str]:
        """The modules of the tasks that the model may have."""
        return list(map(tasks.TASKS.module, self.possible_tasks))

    @property
    def may_read_its_own_data(self) -> bool:
        """Whether a task that the model may have reads files in a format of its own."""
        return any(tasks.task_class(name).takes for name in self.possible_tasks)

    def files(self, names: Iterable[str | None], what: str) -> dict[str, str]:
        """Return the checksums of files that the user names. Errors call each one `what`."""
        return self.checksums.of(existing_file(name, what) for name in names if name)

    def code(self, reference: str | None) -> dict[str, str]:
        """Enter a `module:function` that the stage calls, and give the checksums of its files."""
        if not reference:
            return {}
        self.functions[reference] = {
            "outside_code": outside_code(reference, self.checksums),
            "is_metric": reference == self.model.metric,
            "depends_on": bool(self.model.depends_on),
        }
        listed = [existing(path, "a dependency") for path in self.model.depends_on]
        return self.checksums.of([*project_modules(reference), *listed])

    def _budgets(self) -> tuple[Budget, ...]:
        return self.params.validation.tolerances.get(self.precision, Budget()), self.model.accuracy

    def _tolerance(self, built: str | None) -> Tolerance:
        shared = (self.params.validation.tolerances.get(built or "", Budget()), *self._budgets())
        if self.model.scores.get("top1", ScoreLimits()).max_loss is not None:
            shared = (Budget(max_top1_drop=100), *shared)  # It takes the default's place.
        return Tolerance(
            scores=self.model.scores,
            default=limits_for(self.precision, *shared, built=built),
            outputs={
                name: limits_for(self.precision, *shared, own, built=built)
                for name, own in self.model.outputs.items()
            },
        )
