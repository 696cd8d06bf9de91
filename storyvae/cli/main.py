"""Finds the command, parses its flags, and turns bad input into one line."""

import collections
import importlib
import io
import logging
import os
import re
import signal
import sys
import textwrap
from typing import Any, NoReturn

from absl import flags

import storyvae
from storyvae.errors import UserError
from storyvae.runtime import startup

COMMANDS = {
    "prepare": "Tokenise tables of stories into a folder that `train` reads.",
    "train": "Train a model, or resume its training.",
    "generate": "Write stories for titles.",
    "evaluate": "Score written stories, or a model, against references.",
    "compare": "Put several systems in one table and report, with intervals.",
    "sweep": "Train, decode and score many runs, and put their seeds' means in one table.",
    "sheets": "Write blind sheets for human raters.",
    "ratings": "Sum up the raters' filled sheets.",
    "export": "Copy a workdir's best weights to a small folder of their own.",
}
_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort", "help"}
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|bad_alloc")
_TO_SAVE_MEMORY = {
    "train": "raise train.accumulate, or lower train.batch_size in a new run",
    "generate": "lower --batch_size",
    "evaluate": "lower --draws or --limit",
}


def run(argv: list[str]) -> int:
    """Runs one command line, without the program's name, and returns its exit status."""
    try:
        return _dispatch(argv)
    except UserError as error:
        message = str(error)
    except flags.Error as error:
        message = f"{str(error).rstrip('.')}; see `storyvae {argv[0]} --help`."
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        message = (
            f"{where}{error.strerror or error}; check the path, its permissions and the free space."
        )
    except (MemoryError, RuntimeError) as error:  # JAX reports a device's memory as the second.
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        message = f"out of memory; {_TO_SAVE_MEMORY.get(argv[0], 'free some, and run again')}."
    except KeyboardInterrupt:
        return 130
    print("error:", " ".join(message.split()), file=sys.stderr)
    return 1


def _dispatch(argv: list[str]) -> int:
    if argv == ["--version"]:
        print("storyvae", storyvae.__version__)
        return 0
    if not argv or argv[0] in _HELP:
        print("Give it a title, and it writes a story.\n\nusage: storyvae COMMAND [--help]\n")
        print("\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()))
        return 0
    if argv[0] not in COMMANDS:
        raise UserError(f"{argv[0]!r} is not a command; choose from {', '.join(COMMANDS)}.")

    command, values = importlib.import_module(f"storyvae.cli.{argv[0]}"), flags.FlagValues()
    command.define_flags(values)
    if (_HELP - {"help"}) & set(argv):
        print(f"{command.__doc__}\nflags:", *(_help(values[name]) for name in values), sep="\n")
        return 0
    argv = values.read_flags_from_files(argv)
    _, *extra = values(argv, known_only=hasattr(command, "TAKES_OVERRIDES"))
    if hasattr(command, "TAKES_OVERRIDES"):
        return command.run(values, extra) or 0
    if extra:
        flag = getattr(command, "STRAY_ARGUMENT", "--flag=value")
        raise UserError(
            f"unexpected argument {extra[0]!r}; write {flag}, and quote a pattern or spaces."
        )
    return command.run(values) or 0


def _help(flag: flags.Flag) -> str:
    """absl's own would sort the flags by module and name, and so put the main ones last."""
    default = f" Default: {flag.default_unparsed}." if flag.default or flag.default == 0 else ""
    start = f"  --{flag.name}".ljust(22) + " "
    text = flag.help + default * (flag.default is not False)
    return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * 23)


def _report_unraisable(report: Any) -> None:
    """After a failed save, which we report, each of TensorStore's pending writes complains too."""
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def _exit_on_signals() -> None:
    """Unwinds as Ctrl-C does, so that drafts are removed."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def main() -> NoReturn:
    if sys.argv[1:2] not in (["train"], ["generate"]):  # These keep their work, and resume.
        _exit_on_signals()
    sys.unraisablehook = _report_unraisable
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a story's letters.
    startup.keep_freed_memory()
    startup.trace_quickly()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    said: collections.Counter[str] = collections.Counter()

    def is_new(record: logging.LogRecord) -> bool:  # A file may be read several times.
        said[record.getMessage()] += 1
        return said[record.getMessage()] == 1

    handler.addFilter(is_new)
    logging.getLogger("storyvae").handlers = [handler]  # A notebook's `%run` comes here again.
    logging.getLogger("storyvae").propagate = False
    for library in ("absl", "asyncio"):  # Orbax, its tasks and TFDS log what we report.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.exit(run(sys.argv[1:]))
