"""The command line: picks a command, parses its flags, and turns its errors into exit codes."""

import contextlib
import ctypes
import importlib
import os
import signal
import sys
import textwrap
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from absl import flags as absl_flags

from trainer.cli import flags
from trainer.errors import ConfigError, TrainerError, suggestion
from trainer.run.progress import log_to_stderr
from trainer.storage import staging

COMMANDS = (
    *("train", "launch", "check", "evaluate", "export", "predict", "recommend", "serve"),
    *("vectors", "status", "history", "rollback", "scale", "manifest", "estimator"),
)
_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command, and ends the process with its exit code."""
    code = run(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # Device placement is logged through C's standard output.
    ctypes.CDLL(None).fflush(None)
    staging.clear()
    # TensorFlow's server cannot be stopped, and a thread stuck on a lost peer cannot be joined.
    os._exit(code)


def run(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit code."""
    log_to_stderr()
    try:
        name, rest = _pick_command(list(arguments))
        command = _module(name or "train")
        rest = flags.take_program(rest, name)
        if _HELP_FLAGS & set(rest):
            print(_help(name, command))
            return 0
        flags.parse(rest, name or "train", _flags_of(command))
        return command.run() or 0
    except TrainerError as error:
        was_asked_to_stop = error.exit_code in (128 + signal.SIGINT, 128 + signal.SIGTERM)
        print(error if was_asked_to_stop else f"Error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception:
        traceback.print_exc()
        return 1


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"trainer.cli.{name}")


def _pick_command(arguments: list[str]) -> tuple[str | None, list[str]]:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if not arguments or arguments[0].startswith("-"):
        return None, arguments
    if arguments[0] not in COMMANDS:
        raise ConfigError(
            f"There is no command {arguments[0]!r}. Give one of {', '.join(COMMANDS)}."
            + suggestion(arguments[0], COMMANDS)
        )
    return arguments[0], arguments[1:]


def _flags_of(command: ModuleType) -> list[str]:
    """The names of a command's flags: those that it defines, and those in its `SHARED`."""
    own = [value for value in vars(command).values() if isinstance(value, absl_flags.FlagHolder)]
    return [holder.name for holder in (*own, *command.SHARED)]


def _help(name: str | None, command: ModuleType) -> str:
    lines = [f"Usage: python -m trainer {name or '[COMMAND]'} [flags]", ""]
    if name:
        lines += [str(command.__doc__), "", "Flags:"]
    else:
        lines += [f"  {each:<10}{_module(each).__doc__}" for each in COMMANDS]
        lines += ["", "COMMAND --help lists a command's flags. Those of train, the default:"]
    for flag in (absl_flags.FLAGS[each] for each in _flags_of(command)):
        default = f" Default: {flag.default}." if flag.default else ""
        lines.append(f"  --{flag.name}")
        lines += [f"      {line}" for line in textwrap.wrap(flag.help + default, 88)]
    return "\n".join(lines)
