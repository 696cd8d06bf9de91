"""Runs a check, and keeps and shows its result."""

import json
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks import speed_page
from storyvae.errors import UserError
from storyvae.storage import files


def recorded(
    check: Callable[[pathlib.Path], dict[str, Any]], out: str, overwrite: bool
) -> dict[str, Any]:
    """`check` gets a scratch folder. A taken `out` is refused before it starts."""
    try:
        with (
            files.new_file("--out", out, overwrite) as draft,
            tempfile.TemporaryDirectory() as folder,
        ):
            result = check(pathlib.Path(folder))
            draft.write_text(json.dumps(result, indent=1) + "\n")
    except (UserError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    print(speed_page.section(result), f"Wrote {out}.", sep="\n\n")
    return result
