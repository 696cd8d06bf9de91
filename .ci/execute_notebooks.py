"""Executes each notebook in a folder as Colab would. It fails on an error or a cell that hangs.

Each starts from the packages of colab.txt, in a kernel that has loaded NumPy and Matplotlib, and
installs the last commit by its own first cell.
"""

import pathlib
import subprocess
import sys
import time

import nbformat
from nbclient import NotebookClient

HERE = pathlib.Path(__file__).resolve().parent
PIP = sys.executable, "-m", "pip", "--quiet", "--quiet", "--quiet"

for path in sorted(pathlib.Path(sys.argv[1]).glob("*.ipynb")):
    subprocess.run([*PIP, "uninstall", "--yes", "storyvae"], check=True)
    subprocess.run([*PIP, "install", "--requirement", HERE / "colab.txt"], check=True)
    start, notebook = time.monotonic(), nbformat.read(path, 4)
    install = notebook.cells[1]
    install.source = install.source.replace('".."', repr(f"git+{HERE.parent.as_uri()}"), 1)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import matplotlib.pyplot, numpy"))
    client = NotebookClient(notebook, timeout=900)
    # Its imitation of output widgets can deadlock: jupyter/nbclient issue 312.
    client.comm_open_handlers.clear()
    client.execute(cwd=path.parent)
    nbformat.write(notebook, path)
    print(f"{path.name} ran in {time.monotonic() - start:.0f} s.", flush=True)
