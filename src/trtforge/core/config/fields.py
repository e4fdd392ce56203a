"""What every block of `params.yaml` is made of."""

from collections import Counter
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trtforge.core.errors import nearest

OTHER_KEYS = {
    "conf": "min_score", "iou": "max_iou", "imgsz": "shapes", "names": "classes",
    "weights": "source", "kpt_shape": "keypoint_shape",
}  # fmt: skip
"""The key that does the work of each of Ultralytics' arguments."""


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    """One value where a list is expected stands for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def distinct(values: list[Any]) -> list[Any]:
    """Refuse a list with a repeat, whatever its case."""
    if repeated := [value for value, n in Counter(map(_lowered, values)).items() if n > 1]:
        raise ValueError(f"{repeated[0]} is listed twice. Remove one")
    return values


AnyCase = BeforeValidator(_lowered)
Names = Annotated[list[str], BeforeValidator(as_list)]
Numbers = Annotated[list[float], BeforeValidator(as_list)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A block of parameters, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # A block whose lines are all commented out.
            return {}
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known:
                meant = OTHER_KEYS[key] if OTHER_KEYS.get(key) in known else str(key)
                raise UnknownKey(str(key), nearest(meant, known))
        return {key: value for key, value in data.items() if value is not None}


class UnknownKey(ValueError):
    """A key that its block of `params.yaml` does not have."""

    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"unknown key. {advice}")
        self.key = key


class Settings(BaseModel):
    """All that one stage may know of the parameters. Its cache key holds exactly this."""

    model_config = ConfigDict(extra="forbid")
