"""What the load test found."""

from pydantic import BaseModel


class LoadTest(BaseModel):
    """Runs on a busy GPU, each compared with a quiet run of the same inputs."""

    runs: int
    """For a model of several engines, the count of the one that ran least."""
    streams: int
    differing: int = 0
    """The runs that differed in any bit."""
    wrong: int = 0
    """Those that differed by more than summing in another order explains."""
    worst_error: float = 0
    """The largest relative error in one row of an output, and 1 for anything worse."""
    worst_output: str | None = None
    programmatic_edges: int | None = None
    """At how many places a plain launch would overlap two kernels. None if it is not known."""

    @property
    def summary(self) -> str:
        """The count, for an engine that passed."""
        where = f"on {self.streams} stream{'s' * (self.streams > 1)} of a busy GPU"
        if not self.differing:
            return f"None of {self.runs:,} runs {where} differed from a quiet run."
        return (
            f"{self.differing:,} of {self.runs:,} runs {where} differed from a quiet run, by no "
            f"more than the order of a sum explains ({self.worst_error:.1e})."
        )

    @property
    def problem(self) -> str | None:
        """How often the engine was wrong and by how much, if it ever was."""
        if not self.wrong:
            return None
        size = "100% or more" if self.worst_error >= 1 else f"up to {100 * self.worst_error:.2g}%"
        return (
            f"On a busy GPU, {self.wrong:,} of {self.runs:,} runs gave other outputs than a quiet "
            f'run of the same inputs. A row of "{self.worst_output}" was off by {size}.'
        )
