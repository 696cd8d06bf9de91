"""The TFDS builder for ROCStories. It needs no TensorFlow, and downloads nothing."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from storyvae.data.readers import Row, read_stories


class RocStories(tfds.core.GeneratorBasedBuilder):
    """Titled five-sentence stories, from CSV files that the user has obtained."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, files: Mapping[str, Sequence[str]], encoding: str, data_dir: str) -> None:
        self._files, self._encoding = files, encoding
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        text = tfds.features.Text
        # TFDS shuffles, so each example keeps its position. Sentences are joined by newlines.
        features = {
            "position": np.int64,
            "id": text(),
            "title": text(),
            "story": text(),
            "where": text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="ROCStories (Mostafazadeh et al. 2016).",
            homepage="https://cs.rochester.edu/nlp/rocstories/",
            features=tfds.features.FeaturesDict(features),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, dict[str, Any]]]]:
        return {split: self._generate_examples(paths) for split, paths in self._files.items()}

    def _generate_examples(self, paths: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        rows = (row for path in paths for row in read_stories(path, self._encoding))
        for i, row in enumerate(rows):
            story = "\n".join(row.sentences)
            yield (
                i,
                {
                    "position": i,
                    "id": row.id,
                    "title": row.title,
                    "story": story,
                    "where": row.where,
                },
            )


def load_splits(files: Mapping[str, Sequence[str]], encoding: str) -> dict[str, list[Row]]:
    """Builds the dataset in a temporary folder, and returns each split in file order."""
    tfds.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None):
        builder = RocStories(files=files, encoding=encoding, data_dir=scratch)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
        return {split: _rows(builder.as_data_source(split)) for split in files}


def _rows(source: Any) -> list[Row]:
    examples = sorted(
        source.__getitems__(range(len(source))), key=lambda example: example["position"]
    )
    texts = (
        [example[key].decode() for key in ("id", "title", "story", "where")] for example in examples
    )
    return [Row(id_, title, tuple(story.split("\n")), where) for id_, title, story, where in texts]
