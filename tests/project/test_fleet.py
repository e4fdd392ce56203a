"""A scheduler and workers on loopback, which share no folder with the project or each other."""

import asyncio
import csv
import re
import signal
import socket
import ssl
import sys

import psutil
import pytest
from graphs import mlp, normal
from projects import new_dvc_project, start

from trtforge.project.run import fleet_key

# Each stage notes the folder that it ran in, and the first build waits to be killed.
WATCHED = """
import os, time
plain = main
def main(cell):
    print("in", os.getcwd())
    if os.environ.get("STALL"):
        time.sleep(600)
    plain(cell)
"""


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def project(tmp_path):
    project = new_dvc_project(tmp_path / "project", precisions=["fp32", "fp16"], batch_sizes=[1, 4])
    return project.give(mlp(), x=normal(20, 16))


@pytest.fixture
def lend(tmp_path):
    started = []

    def worker(address, name, **environment):
        (home := tmp_path / name).mkdir()
        own = {"XDG_CACHE_HOME": str(home), "TMPDIR": str(home)}
        words = ("trtforge", "worker", address, "--jobs", "1")
        started.append(start(*words, cwd=home, **own, **environment))
        assert any("is waiting for a scheduler" in line for line in started[-1].stdout)
        return started[-1]

    yield worker
    for process in started:
        with process:
            process.kill()


def listening(*processes):
    return sorted(
        (process.pid, each.laddr.ip)
        for process in processes
        for each in psutil.Process(process.pid).net_connections()
        if each.status == psutil.CONN_LISTEN
    )


def check_that_only_the_key_is_answered(process):
    from distributed import rpc

    async def identity(address, security):
        options = security.get_connection_args("client")
        async with rpc(address, connection_args=options, timeout=30) as server:
            return (await server.identity())["type"]

    sockets = psutil.Process(process.pid).net_connections()
    (port,) = (each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN)
    trusted = fleet_key.security("client")
    assert asyncio.run(identity(f"tls://127.0.0.1:{port}", trusted)) in ("Scheduler", "Worker")
    # A client that has no certificate of its own, and does not care whose the server's is.
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(("127.0.0.1", port)) as plain, pytest.raises(ssl.SSLError):
        keyless.wrap_socket(plain).recv(1)


def test_two_workers_finish_a_project_though_one_is_killed_midway(project, lend, address, tmp_path):
    script = project.folder / "stages/build.py"
    script.write_text(script.read_text() + WATCHED)
    doomed, other = lend(address, "doomed", STALL="1"), lend(address, "other")
    with project.start("trtforge", "run", "--scheduler", address, "--workers", "2") as run:
        printed = ""
        for line in run.stdout:
            printed += line
            if f": in {tmp_path / 'doomed'}" in line:
                ports = sorted((each.pid, "127.0.0.1") for each in (run, doomed, other))
                assert listening(run, doomed, other) == ports  # One each, so none for the web.
                for each in (run, doomed, other):
                    check_that_only_the_key_is_answered(each)
                doomed.kill()
    assert run.returncode == 0, printed
    (lost,) = re.findall(r"warning: (build\S+) will be done again", printed)
    assert f"{lost}: in {tmp_path / 'other'}" in printed
    assert f": in {project.folder}" not in printed
    assert [row["status"] for row in project.rows().values()] == ["passed"] * 4
    gpu = project.results()["machine"]["gpu"]
    assert {row["gpu"] for row in project.rows().values()} == {gpu and gpu["name"]}
    with (project.folder / "reports/history.csv").open() as file:
        assert [line["name"] for line in csv.DictReader(file)].count("net ONNX Runtime") == 2
    assert project.repro() == {"probe"}

    # The worker that is left waits for the next run, and ends cleanly when it is told to.
    assert "validate@net-fp16-2" in project.configure(batch_sizes=[2]).fast("--scheduler", address)
    # It is not sent a model that has changed since the probe.
    probe, edit = project.folder / "stages/probe.py", "open('data/net.onnx', 'ab').write(b' ')"
    probe.write_text(probe.read_text().replace("probe.run(cell)", f"probe.run(cell); {edit}"))
    done = project.command("trtforge", "run", "--scheduler", address, "--redo", "export")
    assert "error: data/net.onnx changed during the run" in done.stdout
    other.send_signal(signal.SIGINT)
    assert "Traceback" not in other.communicate()[0]
    assert other.returncode == 0
    assert list((tmp_path / "other").glob("trtforge/workers/*/*")) == []


@pytest.mark.gpu
def test_a_cpu_worker_builds_and_a_gpu_worker_validates_and_times(project, lend, address, tmp_path):
    for name in ("build", "validate", "benchmark"):
        script = project.folder / f"stages/{name}.py"
        script.write_text(script.read_text() + WATCHED)
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    lend(address, "cpu", **hidden), lend(address, "gpu")
    done = project.command("trtforge", "run", "--scheduler", address, "--workers", "2", **hidden)
    assert done.returncode == 0, done.stdout
    places = set(re.findall(rf"(\w+)@\S+: in {re.escape(str(tmp_path))}/(\w+)", done.stdout))
    assert places - {("build", "gpu")} == {
        ("build", "cpu"),
        ("validate", "gpu"),
        ("benchmark", "gpu"),
    }
    (name,) = re.findall(r"joins, with 1 cores and 1 (.+)\.", done.stdout)
    for row in project.rows().values():
        assert (row["status"], row["validated_on"], row["gpu"]) == ("passed", "engine", name)
        assert row["latency_ms"]["median"] > 0


def test_a_worker_with_another_library_version_is_refused_by_name(project, lend, address, tmp_path):
    record = tmp_path / "site/onnx-0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: onnx\nVersion: 0.1\n")
    worker = lend(address, "old", PYTHONPATH=str(record.parent))
    done = project.command("trtforge", "run", "--scheduler", address)
    assert done.returncode == 1
    assert re.search(rf"worker \S+-{worker.pid} is refused: it has onnx 0.1, and", done.stdout)
    assert "Running stage" not in done.stdout
    assert any("it has onnx 0.1" in line for line in worker.stdout)


def test_a_scheduler_that_runs_already_with_tls(project, lend, address, tmp_path):
    certificate, key = tmp_path / "fleet.pem", tmp_path / "fleet.key"
    subject = ("-subj", "/CN=fleet", "-keyout", key, "-out", certificate)
    project.command("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject)
    tls = {"DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(certificate)}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        tls[f"DASK_DISTRIBUTED__COMM__TLS__{role}__CERT"] = str(certificate)
        tls[f"DASK_DISTRIBUTED__COMM__TLS__{role}__KEY"] = str(key)
    (project.folder / "samples.py").write_text(
        "import glob, numpy as np\ndef load():\n    files = glob.glob('data/*.npz')\n"
        "    yield np.load(files[0])['x'] if files else np.eye(9, 16, dtype='f')\n"
    )
    project.configure(precisions=["fp32"], batch_sizes=[4]).model(data="samples:load")
    words = ("--host", f"tls://{address}", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    with start(sys.executable, "-m", "dask", "scheduler", *words, cwd=tmp_path, **tls) as scheduler:
        try:
            assert any("Scheduler at" in line for line in scheduler.stdout)
            lend(f"tls://{address}", "one", **tls)
            done = project.command("trtforge", "run", "--scheduler", f"tls://{address}", **tls)
        finally:
            scheduler.kill()
    assert done.returncode == 0, done.stdout
    assert "Listening at" not in done.stdout
    # On the worker the loader finds no file, and quietly gives other samples.
    assert "dataset@net failed on a worker" in done.stdout
    row = project.rows()["fp32", 4]
    assert (row["status"], row["accuracy"]["samples"]) == ("passed", 20)
