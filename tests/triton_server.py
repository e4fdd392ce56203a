"""A real Triton server, from NVIDIA's `nvidia-pytriton` wheel, that only this machine can reach."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from projects import environment_with
from tritonclient import http
from tritonclient.http import aio
from tritonclient.utils import np_to_triton_dtype

WHEEL = "nvidia-pytriton==0.7.0"
HOST = "127.0.0.1"


def prepare(site):
    """Make the installed wheel's server ready to run with this version of Python."""
    home = Path(site) / "pytriton/tritonserver"
    stubs = home / "python_backend_stubs" / "{}.{}".format(*sys.version_info)
    for program in (home / "bin/tritonserver", *stubs.iterdir()):
        program.chmod(0o755)
    shutil.copytree(stubs, home / "backends/python", dirs_exist_ok=True)
    return home


@contextlib.contextmanager
def serving(home, repository, log, **environment):
    """The server's address, once it has loaded every model."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [
        home / "bin/tritonserver", f"--model-repository={repository}",
        f"--backend-directory={home / 'backends'}", f"--http-address={HOST}", f"--http-port={port}",
        "--allow-grpc=false", "--allow-metrics=false",
    ]  # fmt: skip
    libraries = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]
    variables = environment_with(LD_LIBRARY_PATH=":".join(filter(None, libraries))) | environment
    with log.open("w") as file:
        server = subprocess.Popen(
            words, env=variables, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 180
        while not _listens(port):
            assert server.poll() is None, log.read_text(errors="replace")[-4000:]
            assert time.monotonic() < deadline, log.read_text(errors="replace")[-4000:]
            time.sleep(0.1)
        yield f"{HOST}:{port}"
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def _listens(port):
    """It opens its port once the models are loaded, and a moment after its log says so."""
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def column(*values):
    """Texts or files' bytes, a row each."""
    return np.array([[v if isinstance(v, bytes) else v.encode()] for v in values], object)


def ask(address, model, feeds, parameters=None):
    """Send the feeds all at once, a request each. A failed one gives its exception."""

    async def send():
        async with aio.InferenceServerClient(address) as client:
            inputs = ([_tensor(*each) for each in feed.items()] for feed in feeds)
            sent = (client.infer(model, own, parameters=parameters) for own in inputs)
            return await asyncio.gather(*sent, return_exceptions=True)

    with ThreadPoolExecutor(1) as pool:  # This thread may have a loop running already.
        return pool.submit(asyncio.run, send()).result()


def counts(address, model):
    """How many samples the model has answered, and in how many runs."""
    with http.InferenceServerClient(address) as client:
        (found,) = client.get_inference_statistics(model)["model_stats"]
    return found["inference_count"], found["execution_count"]


def _tensor(name, array):
    kind = np_to_triton_dtype(array.dtype)
    return http.InferInput(name, list(array.shape), kind).set_data_from_numpy(array)
