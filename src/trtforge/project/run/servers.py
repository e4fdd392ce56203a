"""Dask's scheduler and worker, without the web server that each would open beside itself."""

from typing import Any

import distributed


class _NoWebServer:
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Dask has no setting that leaves this port closed."""


class Scheduler(_NoWebServer, distributed.Scheduler):
    """Dask's scheduler with no web server. Give it `dashboard=False`."""


class Worker(_NoWebServer, distributed.Worker):
    """Dask's worker with no web server. Give it `dashboard=False`."""
