"""Who may join a fleet, or give work to the fork server of a `dvc repro`."""

import os
import socket
import subprocess
import sys
from datetime import UTC, datetime

import dask.config
import pytest
from cryptography import x509
from projects import command

from trtforge import TrtforgeError
from trtforge.project.run import fleet_key
from trtforge.project.run.under_dvc import _admit

SCHEDULER = """
import sys
from trtforge.project.run.fleet import Fleet
Fleet(sys.argv[1], 1).client
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def key(tmp_path, monkeypatch):
    monkeypatch.delenv(fleet_key.VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    fleet_key.make_key_if_missing()
    return tmp_path / "trtforge/fleet.pem"


def own_certificates(file, roles=fleet_key.ROLES):
    given = {f"{role}.cert": str(file) for role in roles} | {"ca-file": str(file)}
    return dask.config.set({f"distributed.comm.tls.{name}": path for name, path in given.items()})


def test_the_key_is_private_is_made_once_and_never_expires(key):
    content = key.read_bytes()
    fleet_key.make_key_if_missing()
    assert (key.read_bytes(), key.stat().st_mode & 0o777) == (content, 0o600)
    assert x509.load_pem_x509_certificates(content)[0].not_valid_after_utc.year == 9999
    assert list(key.parent.iterdir()) == [key]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda key: key.unlink(), "Copy it from the project's machine"),
        (lambda key: key.chmod(0o644), "chmod 600"),
        (lambda key: key.write_bytes(key.read_bytes()[:300]), "is not a fleet's key"),
    ],
)
def test_a_key_that_cannot_be_used_is_named(key, spoil, message):
    spoil(key)
    with pytest.raises(TrtforgeError, match=message):
        fleet_key.security("worker")


def test_certificates_of_the_users_own_that_cannot_work_are_named(key, monkeypatch):
    with own_certificates(key, ["client"]), pytest.raises(TrtforgeError, match="for the worker"):
        fleet_key.security("worker")
    key.unlink()
    monkeypatch.setattr(fleet_key, "VALID_UNTIL", datetime(2020, 1, 2, tzinfo=UTC))
    fleet_key.make_key_if_missing()
    with own_certificates(key), pytest.raises(TrtforgeError, match="expired on 2020-01-02"):
        fleet_key.security("worker")


def test_a_worker_with_another_key_is_turned_away(key, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    other = os.environ | {fleet_key.VARIABLE: str(tmp_path / "other.pem")}
    words = [sys.executable, "-c", SCHEDULER, port]
    with subprocess.Popen(words, cwd=tmp_path, env=other, **pipes) as scheduler:
        assert scheduler.stdout.readline() == b"ready\n"
        done = command("trtforge", "worker", port, cwd=tmp_path)
        scheduler.kill()
    assert (done.returncode, "Traceback" in done.stdout) == (1, False)
    assert f"Both ends need the same key, which is {key} here" in done.stdout


def test_a_run_on_one_machine_opens_no_port(tmp_path):
    script = (
        "import psutil; from trtforge.project.run.cluster import Cluster; cluster = Cluster(1); "
        "cluster.find_machine('auto'); cluster.warm(()); own = psutil.Process(); "
        "family = [own, *own.children()]; "
        "ports = [each for process in family for each in process.net_connections()]; "
        "print(len(cluster.members()), len(family), ports); cluster.close()"
    )
    assert command(sys.executable, "-c", script, cwd=tmp_path).stdout.endswith("1 2 []\n")


def test_the_fork_server_of_a_run_admits_only_that_runs_processes():
    name = f"trtforge-test-{os.getpid()}"
    script = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect('\\0{name}'); input()"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        with (
            subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as client,
            subprocess.Popen(["cat"], stdin=subprocess.PIPE) as another_run,
            listener.accept()[0] as connection,
        ):
            assert (_admit(connection, another_run.pid), _admit(connection, os.getpid())) == (
                False,
                True,
            )
            client.kill()
