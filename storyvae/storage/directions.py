"""Directions in one model's latent space. A file holds one, and a model's folder may hold some."""

import os

import numpy as np
from etils import epath
from jaxtyping import Float

from storyvae.errors import UserError
from storyvae.storage import checkpoints, files
from storyvae.storage.records import read_record, write_record
from storyvae.types import Params


class Directions:
    def __init__(self, model_folder: epath.Path, params: Params) -> None:
        self._folder, self._params = model_folder / "directions", params

    def read(self, name: str | os.PathLike[str]) -> list[float]:
        """One of the model's own, by its name, or the one in a file."""
        own = {path.stem.lower(): path for path in self._paths()}
        path = own.get(str(name).strip().lower()) or epath.Path(os.path.expanduser(name))
        if not os.path.isfile(path):
            names = "".join(f"{x}, " for x in sorted(own))
            raise UserError(
                f"this model has no direction {str(name)!r}; give {names}{'or ' * bool(own)}a file "
                "from save_direction."
            )
        record = read_record(path, "direction")
        if record.get("weights") != checkpoints.checksum(self._params):
            raise UserError(f"{path} is a direction of another model; make it again with this one.")
        return record["direction"]

    def write(self, path: str, direction: Float[np.ndarray, " Z"], overwrite: bool) -> None:
        fields = {"weights": checkpoints.checksum(self._params), "direction": direction.tolist()}
        with files.new_file("path", path, overwrite) as draft:
            write_record(draft, "direction", **fields)

    def export(self, model_folder: epath.Path, rounded: Params) -> None:
        """Copies the model's own to its export, whose weights may have another checksum."""
        for path in self._paths():
            record = read_record(path, "direction")
            if record.get("weights") == checkpoints.checksum(self._params):
                record["weights"] = checkpoints.checksum(rounded)
            (model_folder / "directions").mkdir(exist_ok=True)
            write_record(model_folder / "directions" / path.name, "direction", **record)

    def _paths(self) -> list[epath.Path]:
        return [*self._folder.glob("*.json")] if self._folder.exists() else []
