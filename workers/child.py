"""A child process that runs jobs, and is replaced when it dies or misses a deadline.

LLVM aborts on some inputs, a faulting kernel ruins its CUDA context, and some kernels never end.
"""

import contextlib
import ctypes
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tilefarm.errors import TilefarmError

START_SECONDS = 120
MESSAGE_BYTES = 1500
PR_SET_PDEATHSIG = 1

_parent: Connection | None = None


class JobFailed(TilefarmError):
    """The job raised an unforeseen error, or its process died. The next job gets a new process."""


class JobTimeout(JobFailed):
    """The job missed its deadline."""


def allow(seconds: float) -> None:
    """Called by a job: replace its deadline by one that is `seconds` from now."""
    if _parent:
        _parent.send(("allow", seconds))


class Child:
    """Starts with its first job."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: bytes, seconds: float) -> bytes:
        """Call a pickled callable, and return its pickled result.

        A TilefarmError that the job raises is raised here. Anything else becomes JobFailed.
        """
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            self._log.truncate(0)
            self._pipe.send((job, seconds))
            kind, value = self._receive(START_SECONDS)
            while kind == "allow":
                kind, value = self._receive(value)
        except (EOFError, ConnectionError):
            raise JobFailed(self._obituary()) from None
        except BaseException:
            self.close()
            raise
        if kind == "done":
            return bytes(value)
        if isinstance(value, JobFailed):
            self.close()
        raise value

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
            self._process.wait()
            self._pipe.close()
            self._log.close()
            self._process = None

    def _start(self) -> None:
        self.close()
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  It lives as long as the process.
        # Idle BLAS threads spin, and would disturb the timings.
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as c; c.serve({theirs.fileno()})"],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()

    def _receive(self, seconds: float) -> tuple[str, Any]:
        if not self._pipe.poll(seconds):
            raise JobTimeout(f"no answer within {seconds:g} s")
        return self._pipe.recv()

    def _obituary(self) -> str:
        assert self._process is not None
        status = self._process.wait()
        self._log.seek(0)
        said = self._log.read()[-MESSAGE_BYTES:].decode(errors="replace").strip()
        self.close()
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        return f"the process {how}" + (f": {said}" if said else "")


def serve(descriptor: int) -> None:
    global _parent
    # A parent that is killed outright must not leave this process holding a device.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _parent = Connection(descriptor)
    with contextlib.suppress(EOFError):
        while True:
            job, seconds = _parent.recv()
            try:
                call = pickle.loads(job)  # The first job's imports are not on its clock.
                allow(seconds)
                _parent.send(("done", pickle.dumps(call())))
            except TilefarmError as error:
                _parent.send(("raised", error))
            except Exception:
                _parent.send(("raised", JobFailed(traceback.format_exc()[-MESSAGE_BYTES:])))
