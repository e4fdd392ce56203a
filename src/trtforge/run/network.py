"""Dask's addresses and settings, as both ends of a fleet use them."""

import ipaddress
import logging
import socket
import warnings
from typing import Any
from urllib.parse import urlsplit

from trtforge.errors import TrtforgeError
from trtforge.logs import log

DEFAULT_PORT = 8786
LOOPBACK = "127.0.0.1"
# Dask opens a web port beside every scheduler and worker, on every interface unless told.
NO_WEB: dict[str, Any] = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}


def configure_dask() -> None:
    """Call before Dask is used. Its messages show only with --verbose."""
    import dask.config
    import distributed  # noqa: F401 - importing it sets up the loggers that are quietened here

    dask.config.set(
        {
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.scheduler.worker-ttl": "2 minutes",
            "distributed.scheduler.work-stealing": False,
            "distributed.worker.profile.enabled": False,
        }
    )
    warnings.filterwarnings("ignore", module="distributed")
    for name in ("distributed", "tornado", "asyncio", "bokeh"):
        quiet = not log.isEnabledFor(logging.DEBUG)
        logging.getLogger(name).setLevel(logging.CRITICAL + 1 if quiet else logging.WARNING)


def full_address(given: str) -> str:
    """`8786`, `:8786`, `HOST`, `HOST:PORT` or `tls://HOST:PORT`, with every part filled in."""
    text = f":{given}" if given.isdecimal() else given
    try:
        parts = urlsplit(text if "://" in text else f"tcp://{text}")
        host, port = parts.hostname or LOOPBACK, parts.port or DEFAULT_PORT
        if parts.scheme not in ("tcp", "tls"):
            raise ValueError(parts.scheme)
    except ValueError:
        raise TrtforgeError(
            f'"{given}" is not an address.', "Write HOST:PORT, or tls://HOST:PORT."
        ) from None
    address = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    if parts.scheme == "tls":
        _check_certificates()
    elif not _is_loopback(host):
        log.warning(
            f"{address} has no TLS, so whoever can reach it can run code on every machine of the "
            "fleet. Use tls:// on a network that you do not trust."
        )
    return address


def route_to(address: str) -> str | None:
    """This machine's own address on the way to another. None if nothing listens there."""
    parts = urlsplit(address)
    try:
        with socket.create_connection((parts.hostname, parts.port or 0), timeout=5) as connection:
            return connection.getsockname()[0]
    except OSError:
        return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_certificates() -> None:
    import dask.config

    if not dask.config.get("distributed.comm.tls.ca-file", None):
        raise TrtforgeError(
            "a tls:// address needs certificates, and Dask's configuration names none.",
            "Set ca-file, and each role's cert and key, under distributed.comm.tls.",
        )
