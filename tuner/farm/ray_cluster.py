"""Starts a Ray that talks to this machine alone, or joins the user's cluster."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from unittest import mock

from tilefarm.errors import TilefarmError

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    # Under `uv run`, Ray would upload the working folder and build a second environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_EMBEDDED = {
    # Despite its name, this makes Ray use 127.0.0.1 on Linux too, and look up no outward route.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Given here, it is not written to the home folder.
}
OBJECT_STORE_BYTES = 256 << 20


@contextlib.contextmanager
def connection(address: str | None, workers: int) -> Iterator[None]:
    """Within this, Ray is connected to the cluster at `address`, or to one on this machine.

    A Ray that the caller's program has already started is used as it is, and left running.
    """
    with mock.patch.dict(os.environ, _ALWAYS if address else _ALWAYS | _EMBEDDED):
        import ray

        if ray.is_initialized():
            yield
            return
        # Sockets go in this folder, and their paths may have at most 107 bytes.
        with tempfile.TemporaryDirectory(
            prefix="ray", dir="/tmp", ignore_cleanup_errors=True
        ) as folder:
            try:
                _join(address) if address else _start(workers, folder)
                yield
            finally:
                ray.shutdown()


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, **_QUIET)
    except Exception as error:  # Ray raises many kinds, among them a bare Exception.
        raise TilefarmError(f"cannot join the Ray cluster at {address}: {error}") from None


def _start(workers: int, folder: str) -> None:
    """Start a Ray for this process alone, which contacts no other machine."""
    import ray
    from ray._private import node, ray_constants

    # The API server asks cloud metadata addresses which cloud this is, even with no dashboard, and
    # no setting stops it. The constant was read from the environment if Ray was imported earlier.
    with (
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        for last in (False, True):  # On an overloaded machine, Ray's own start-up may time out.
            try:
                ray.init(
                    address="local",
                    num_cpus=workers,
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    _temp_dir=folder,
                    **_QUIET,
                )
                return
            except Exception as error:
                ray.shutdown()
                if last:
                    raise TilefarmError(f"cannot start Ray: {error}") from None
