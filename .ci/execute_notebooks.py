"""Executes each notebook in a folder, in place. It fails on an error or on a cell that hangs."""

import pathlib
import sys
import time

import nbformat
from nbclient import NotebookClient

for path in sorted(pathlib.Path(sys.argv[1]).glob("*.ipynb")):
    start, notebook = time.monotonic(), nbformat.read(path, 4)
    client = NotebookClient(notebook, timeout=900)
    # Its imitation of output widgets can deadlock: jupyter/nbclient issue 312.
    client.comm_open_handlers.clear()
    client.execute(cwd=path.parent)
    nbformat.write(notebook, path)
    print(f"{path.name} ran in {time.monotonic() - start:.0f} s.", flush=True)
