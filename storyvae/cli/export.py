"""usage: storyvae export --model=WORKDIR --out=DIR

Copies the best checkpoint's weights, the vocabulary, the model's description, its directions and a
model card to a new folder, which can be moved anywhere and given to `generate --model`. After
`hf upload OWNER/NAME DIR`, anyone can name it as --model=hf://OWNER/NAME.
"""

from absl import flags

from storyvae.cli import common


def define_flags(values: flags.FlagValues) -> None:
    common.define_path(values, "model", "Name the workdir to export.")
    common.define_path(values, "out", "Name a new folder for the export.")
    common.define_path(values, "base", "The pretrained base's folder or id, if it has moved.")
    flags.DEFINE_bool(
        "float16", False, "Halve the size by rounding. Some stories will change.", values
    )


def run(values: flags.FlagValues) -> None:
    common.require(values, "model", "out")
    from storyvae.storage.directions import Directions
    from storyvae.storage.model_folder import export_model, folder_of, read_model

    model = read_model(folder := folder_of(values.model), values.base)
    export_model(model, values.out, values.float16, Directions(folder, model.params))
    print(f"Exported step {model.training['step']} to {values.out}.")
