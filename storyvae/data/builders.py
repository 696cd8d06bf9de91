"""The TFDS builders of ROCStories and WritingPrompts. They need no TensorFlow.

They write shard by shard, in file order. TFDS's other kind of builder shuffles, which holds a
gigabyte in memory and needs TensorFlow for more.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core.writer import ExampleWriter

from storyvae.data.datasets import read_examples
from storyvae.data.entries import Entry

_SHARD = 10_000  # Stories. TFDS holds a shard in memory while it writes it.

Shard = Callable[[], Iterator[tuple[int, dict[str, Any]]]]


class _Uncompressed(ExampleWriter):
    """TFDS would compress each record on its own, which a scratch dataset does not repay."""

    def write(self, path: os.PathLike[str], examples: Iterable[tuple[Any, bytes]]) -> None:
        records = [example for _, example in examples]  # So that a reader's errors stay its own.
        try:
            with contextlib.closing(
                ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed")
            ) as writer:
                for record in records:
                    writer.write(record)
        except RuntimeError as error:  # ArrayRecord's word for a full disk.
            raise OSError(str(error).partition(";")[0]) from None


class Stories(tfds.core.ShardBasedBuilder):
    """Titled stories, from the user's own files."""

    VERSION = tfds.core.Version("3.0.0")
    HOMEPAGE: str | None = None

    def __init__(self, *, splits: Mapping[str, tuple[int, Iterator[Entry]]], data_dir: str) -> None:
        """`splits` gives the number of stories in each split, and a reader of them."""
        self._splits = splits
        super().__init__(data_dir=data_dir, file_format="array_record")

    def build(self) -> None:
        tfds.disable_progress_bar()
        with contextlib.redirect_stdout(None):
            self.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )

    def entries(self, split: str, places: Iterable[int]) -> Iterator[Entry]:
        return (Entry(**example) for example in read_examples(self, split, places))

    def _info(self) -> tfds.core.DatasetInfo:
        texts = {name: tfds.features.Text() for name in ("id", "title", "story", "where", "brief")}
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            homepage=self.HOMEPAGE,
            features=tfds.features.FeaturesDict(texts | {"is_split": np.bool_}),
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Shard]]:
        def next_shard(entries: Iterator[Entry]) -> Iterator[tuple[int, dict[str, Any]]]:
            return enumerate(
                {name: getattr(entry, name) for name in self.info.features}
                for entry in itertools.islice(entries, _SHARD)
            )

        return {
            split: [functools.partial(next_shard, entries) for _ in range(0, size, _SHARD)]
            for split, (size, entries) in self._splits.items()
        }

    def _example_writer(self) -> ExampleWriter:
        return _Uncompressed(self.info.file_format)


class RocStories(Stories):
    """ROCStories (Mostafazadeh et al. 2016), or other stories that come split into sentences."""

    HOMEPAGE = "https://cs.rochester.edu/nlp/rocstories/"


class WritingPrompts(Stories):
    """WritingPrompts (Fan, Lewis and Dauphin 2018), from fairseq's pairs of files."""

    HOMEPAGE = "https://github.com/facebookresearch/fairseq/tree/main/examples/stories"
