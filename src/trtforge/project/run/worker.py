"""`trtforge worker`: lending this machine to a scheduler."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from trtforge.core import cache, resources
from trtforge.core.errors import explained
from trtforge.core.logs import log
from trtforge.project.run import fleet_key
from trtforge.project.run.blobs import Blobs
from trtforge.project.run.host import HOST, installed_state
from trtforge.project.run.network import check_handshake, configure_dask, full_address, route_to

RETRY_S = 0.5


def lend_machine(address: str, jobs: int | None, listen: str | None) -> None:
    """Work for one run after another, until stopped."""
    address, home = full_address(address), cache.folder() / "workers" / HOST.name
    home.mkdir(parents=True, exist_ok=True)
    for folder in home.iterdir():  # Of workers that were killed.
        if folder.name.isdecimal() and not psutil.pid_exists(int(folder.name)):
            shutil.rmtree(folder, ignore_errors=True)
    folder = home / str(os.getpid())
    folder.mkdir(mode=0o700, exist_ok=True)  # It will hold the projects' models and data.
    HOST.name, HOST.cores = f"{HOST.name}-{os.getpid()}", jobs or resources.cores()
    HOST.blobs, HOST.started_with = Blobs(folder), installed_state()
    HOST.warm()
    configure_dask(folder)
    try:
        with suppress(asyncio.CancelledError):
            asyncio.run(_serve(address, listen and full_address(listen), folder))
    finally:
        HOST.close()
        shutil.rmtree(folder, ignore_errors=True)


async def _serve(address: str, listen: str | None, folder: Path) -> None:
    from trtforge.project.run.servers import Worker

    if task := asyncio.current_task():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    while True:
        log.info(f"{HOST.name} is waiting for a scheduler at {address}.")
        while not (interface := await asyncio.to_thread(route_to, address)):
            await asyncio.sleep(RETRY_S)
        # Not sooner: on the project's own machine, the first run makes the key.
        own, security = urlsplit(listen or ""), fleet_key.security("worker")
        with explained(f"cannot join the scheduler at {address}.", fleet_key.how_to_match()):
            context = security.get_connection_args("worker")["ssl_context"]
            try:
                await asyncio.to_thread(check_handshake, address, context)
            except OSError:
                if await asyncio.to_thread(route_to, address):
                    raise
                continue  # That run has just ended.
            worker = await Worker(
                address,
                name=HOST.name,
                nthreads=2 * HOST.cores,
                memory_limit=0,
                host=own.hostname or interface,  # Dask's own default is every interface.
                protocol="tls",
                security=security,
                port=own.port,
                local_directory=str(folder / "dask"),
                death_timeout=30,
                dashboard=False,
            )
        log.info(f"Joined {address}, with {HOST.cores} cores.")
        try:
            await worker.finished()
        finally:
            await worker.close(timeout=2)
        await asyncio.sleep(2 * RETRY_S)  # A scheduler that is closing still answers.
