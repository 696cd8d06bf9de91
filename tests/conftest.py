import gc
import importlib.metadata
import os
import tempfile

import pytest
from hypothesis import settings

# Compiling is most of the suite's time, and the programs are tiny. Child processes inherit this.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Twice as fast. Later ones crash.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tracing is most of the rest. Source locations, named scopes and frequent collections slow it.
os.environ |= {"JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0", "FLAX_PROFILE": "false"}
gc.set_threshold(200_000, 50, 50)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """One cache of compiled programs for this run's workers and child processes."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["HF_HOME"] = os.environ.get(
            "HF_HOME", os.path.expanduser("~/.cache/huggingface")
        )
        os.environ["XDG_CACHE_HOME"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The bundled corpus, prepared: 40 training stories."""
    from storyvae.data.prepare import prepare
    from tests.helpers import DEMO

    folder = tmp_path_factory.mktemp("prepared") / "data"
    prepare({"train": [str(DEMO)]}, str(folder))
    return folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a tiny random pretrained base."""
    from tests.llama_base import write_base

    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns what it printed."""
    from storyvae.cli.main import run

    def succeeds(*argv):
        status = run([str(word) for word in argv])
        out, err = capsys.readouterr()
        assert status == 0, err
        return out

    return succeeds


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail with one line, and returns that line."""
    from storyvae.cli.main import run

    def fails(*argv):
        status = run([str(word) for word in argv])
        (line,) = capsys.readouterr().err.splitlines()
        assert status == 1
        assert line.startswith("error: ")
        return line

    return fails
