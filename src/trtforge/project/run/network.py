"""Dask's addresses and settings, as both ends of a fleet use them."""

import logging
import socket
import ssl
import warnings
from pathlib import Path
from urllib.parse import urlsplit

from trtforge.core.errors import TrtforgeError
from trtforge.core.logs import log

DEFAULT_PORT = 8786
LOOPBACK = "127.0.0.1"


def configure_dask(folder: Path) -> None:
    """Call before Dask is used. Its messages show only with --verbose.

    Dask puts its working folder on `sys.path`, so that must not be in one that all users share.
    """
    import dask.config
    import distributed  # noqa: F401 - importing it sets up the loggers that are quietened here

    dask.config.set(
        {
            "temporary-directory": str(folder),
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
    """Expand `8786`, `:8786`, `HOST` or `HOST:PORT` to a TLS address, even if it says `tcp://`."""
    text = f":{given}" if given.isdecimal() else given
    try:
        parts = urlsplit(text if "://" in text else f"tcp://{text}")
        host, port = parts.hostname or LOOPBACK, parts.port or DEFAULT_PORT
        if parts.scheme not in ("tcp", "tls"):
            raise ValueError(parts.scheme)
    except ValueError:
        raise TrtforgeError(f'"{given}" is not an address.', "Write HOST:PORT.") from None
    return f"tls://{f'[{host}]' if ':' in host else host}:{port}"


def route_to(address: str) -> str | None:
    """Return this machine's address on the way to another, or None if nothing listens there."""
    parts = urlsplit(address)
    try:
        with socket.create_connection((parts.hostname, parts.port or 0), timeout=5) as connection:
            return connection.getsockname()[0]
    except OSError:
        return None


def check_handshake(address: str, context: ssl.SSLContext) -> None:
    """Raise OSError at once unless we trust the server's certificate. Dask would keep trying."""
    parts = urlsplit(address)
    with socket.create_connection((parts.hostname, parts.port or 0), timeout=30) as connection:
        context.wrap_socket(connection).close()
