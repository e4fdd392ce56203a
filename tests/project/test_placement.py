"""Which machine and GPU a job gets."""

import pytest

from trtforge import TrtforgeError
from trtforge.core.records.hardware import Gpu, Machine, Runtime
from trtforge.project import Cell
from trtforge.project.declared import PIPELINE
from trtforge.project.run.host import Offer
from trtforge.project.run.jobs import Job
from trtforge.project.run.network import full_address
from trtforge.project.run.placement import Demand, Member, suits, take_seat

GIB = 2**30


def member(cores=8, memory=64, gpus=0, kind="A", gpu_gib=80, cpu="x"):
    gpu = Gpu(name=kind, compute_capability="9.0", memory_mib=1024 * gpu_gib, driver="CUDA 13.0")
    runtime = Runtime(name="tensorrt-rtx", version="1")
    machine = Machine(cpu=cpu, runtime=runtime, gpu=gpu if gpus else None)
    return Member(Offer("box", cores, memory * GIB, machine, list(map(str, range(gpus)))))


def demand(stage, weights=0, uses_gpu=True):
    job = Job(PIPELINE[stage], Cell("net", "fp16", 1))
    job.key = {"uses_gpu": uses_gpu}
    return Demand(job, weights * GIB)


def seated(box, *demands):
    return [take_seat(each, [box]) for each in demands]


def test_every_gpu_is_used_and_none_times_two_engines():
    seats = seated(member(gpus=3), *(demand("benchmark") for _ in range(4)))
    assert [seat and seat.gpu for seat in seats] == ["0", "1", "2", None]


def test_a_search_and_a_benchmark_do_not_share_a_gpu():
    search, benchmark = seated(member(cores=32, gpus=1), demand("search"), demand("benchmark"))
    assert (search.cores, benchmark) == (16, None)


def test_validations_spread_over_the_gpus_within_their_memory():
    seats = seated(member(gpus=2, gpu_gib=8), *(demand("validate", 1) for _ in range(5)))
    assert [seat and seat.gpu for seat in seats] == ["0", "1", "0", "1", None]


def test_cores_and_memory_bound_the_jobs_but_an_idle_machine_takes_any():
    assert list(map(bool, seated(member(cores=2), *[demand("lower")] * 3))) == [True, True, False]
    assert list(map(bool, seated(member(memory=25), *[demand("lower", 1)] * 3))) == [1, 1, 0]
    assert all(seated(member(memory=1), demand("lower", 5)))


@pytest.mark.parametrize("order", [("baseline", "lower"), ("lower", "baseline")])
def test_the_baseline_has_the_cpu_to_itself(order):
    assert list(map(bool, seated(member(), *map(demand, order)))) == [True, False]


@pytest.mark.parametrize("uses_gpu", [True, False])
def test_a_library_is_timed_on_a_quiet_machine(uses_gpu):
    seats = seated(member(gpus=1), demand("reference"), demand("library", uses_gpu=uses_gpu))
    assert list(map(bool, seats)) == [True, not uses_gpu]


def test_cpu_work_goes_to_machines_with_no_gpu_first():
    plain, with_gpu = member(cores=2), member(gpus=1)
    seats = [take_seat(demand("build", uses_gpu=False), [with_gpu, plain]) for _ in range(3)]
    assert [(seat.member, seat.gpu) for seat in seats] == [(plain, None)] * 2 + [(with_gpu, None)]


def test_only_the_hardware_in_the_key_measures():
    wanted = member(gpus=1)
    boxes, machine = [wanted, member(gpus=1, kind="B"), member(cpu="y")], wanted.offer.machine
    assert [suits(box, demand("validate").job, machine) for box in boxes] == [True, False, False]
    assert [suits(box, demand("baseline").job, machine) for box in boxes] == [True, True, False]


@pytest.mark.parametrize("given", ["9000", ":9000", "127.0.0.1:9000", "tcp://127.0.0.1:9000"])
def test_an_address_with_no_host_is_loopback(given):
    assert full_address(given) == "tls://127.0.0.1:9000"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("box:port", "not an address"),
        ("http://box", "not an address"),
    ],
)
def test_a_bad_address_is_named(given, message):
    with pytest.raises(TrtforgeError, match=message):
        full_address(given)
