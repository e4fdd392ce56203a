"""How a model's graphs run: once, in sequence, in a loop, or each by itself."""

from typing import TYPE_CHECKING

from trtforge.core.batching import DriverRecord
from trtforge.core.errors import TrtforgeError
from trtforge.core.registry import Registry

if TYPE_CHECKING:
    from trtforge.runtime.drivers.base import Driver

DRIVERS = Registry["type[Driver]"](
    {
        "single": "trtforge.runtime.drivers.single:SingleDriver",
        "sequence": "trtforge.runtime.drivers.sequence:SequenceDriver",
        "loop": "trtforge.runtime.drivers.loop.driver:LoopDriver",
        "towers": "trtforge.runtime.drivers.towers:TowersDriver",
    }
)


def driver_class(name: str) -> "type[Driver]":
    """The class of the driver with this name."""
    if name not in DRIVERS:
        raise TrtforgeError(f'this trtforge has no driver "{name}".', "Upgrade trtforge.")
    return DRIVERS.load(name)


def make_driver(record: DriverRecord) -> "Driver":
    """A driver that has no graphs yet, and so can only describe its model."""
    return driver_class(record.name)(record.options)
