"""Starts tasks on this machine as children that cannot outlive their launcher."""

import contextlib
import ctypes
import os
import random
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from trainer.errors import ConfigError

Main = Callable[[Sequence[str]], NoReturn]
PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
# Below the ports that the kernel hands to outgoing connections.
_PORTS = range(20000, 32000)


def reserve_port() -> socket.socket:
    """A bound socket, which keeps other launchers off its port while a task restarts."""
    for port in random.SystemRandom().sample(_PORTS, 500):
        holder = socket.socket()
        try:
            holder.bind(("127.0.0.1", port))
        except OSError:
            holder.close()
            continue
        # From here on, a server that sets this option too may listen on the port.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return holder
    raise ConfigError(f"No port from {_PORTS.start} to {_PORTS.stop} is free. Free a few.")


class Child:
    """`python -m trainer` with these arguments, in a process group of its own.

    With no `log`, it writes where this process does.

    With `main`, the fork calls that, which spares it seconds of importing TensorFlow. That
    is safe only while this process has run no op and opened no remote file.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        environ: Mapping[str, str],
        log: str | None,
        main: Main | None,
    ) -> None:
        self.code: int | None = None
        launcher = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        with open(log or os.devnull, "ab") as output:
            # A signal that arrives before the child has dropped our handlers must wait for that.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            self.pid = os.fork()
            if not self.pid:
                try:
                    _detach(name, launcher, environ, output.fileno() if log else None)
                    (main or _start_afresh)(arguments)
                except SystemExit as ending:
                    os._exit(ending.code if isinstance(ending.code, int) else bool(ending.code))
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self) -> int | None:
        """The exit code, with 128 added to a signal's number."""
        if self.code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self.code = code if code >= 0 else 128 - code
                # Ends whatever the user's code started.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
        return self.code

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has suspended it."""
        options = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        with contextlib.suppress(ChildProcessError, AttributeError):
            return os.waitid(os.P_PID, self.pid, options) is not None
        return False

    def send(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def _detach(name: str, launcher: int, environ: Mapping[str, str], log: int | None) -> None:
    """Drops what a new fork has inherited, and has the kernel end it with its launcher."""
    os.setsid()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        libc.prctl(_PR_SET_NAME, name.encode())
    if os.getppid() != launcher:
        os._exit(1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if log is not None:
        os.dup2(log, 1)
        os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ.clear()
    os.environ.update(environ)
    np.random.seed()


def _start_afresh(arguments: Sequence[str]) -> NoReturn:
    # With -m, a package of the user's own in the working folder could take this one's place.
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    code = f"import sys; sys.path[0] = {home!r}; from trainer.cli import main; main()"
    os.execv(sys.executable, [sys.executable, "-c", code, *arguments])
