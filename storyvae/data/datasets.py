"""Reads a built TFDS dataset, without TensorFlow."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from storyvae.data.columns import entries_of
from storyvae.data.entries import Entry, ReadOptions
from storyvae.errors import UserError

_BATCH = 512  # Examples a read.


def read_dataset(folder: str, split: str, reading: ReadOptions) -> Iterator[Entry]:
    """The stories of one split, in stored order. A dataset's only split need not be named."""
    try:
        builder = tfds.builder_from_directory(folder)
        splits = list(builder.info.splits)
        if split not in splits and (split or len(splits) != 1):
            raise UserError(
                f"{folder} has the splits {', '.join(splits)}; name one, as in "
                f"{folder}:{splits[0]}."
            )
        split = split or splits[0]
        examples = enumerate(read_examples(builder, split), 1)
        yield from entries_of(((f"{folder}:{split}, example {n}", e) for n, e in examples), reading)
    except (UserError, OSError):
        raise
    except Exception as error:  # TFDS, protobuf and ArrayRecord share no narrower class.
        raise UserError(
            f"{folder} is not a whole TFDS dataset of text ({str(error)[:200]}); build it again."
        ) from None


def read_examples(
    builder: Any, split: str, places: Iterable[int] | None = None
) -> Iterator[dict[str, Any]]:
    """Examples as plain values. Only a format with random access can be asked for `places`.

    TFDS's own decoding, by way of NumPy, is much slower than reading the protocol buffer.
    """
    kinds = builder.info.features.items()
    lists = {name for name, kind in kinds if isinstance(kind, tfds.features.Sequence)}
    for record in _records(builder, split, places):
        features = tf_example_pb2.Example.FromString(record).features.feature
        found = {name: _values(features[name]) for name in sorted(features)}
        yield {name: v if name in lists or len(v) != 1 else v[0] for name, v in found.items()}


def _values(feature: Any) -> list[Any]:
    texts = [value.decode(errors="surrogateescape") for value in feature.bytes_list.value]
    return texts or list(feature.int64_list.value)


def _records(builder: Any, split: str, places: Iterable[int] | None) -> Iterator[bytes]:
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        for path in builder.info.splits[split].filepaths:
            yield from _tfrecords(path)
        return
    raw = tfds.decode.DeserializeMethod.RAW_BYTES
    source = builder.as_data_source(split, deserialize_method=raw)
    places = iter(range(len(source)) if places is None else places)
    while batch := list(itertools.islice(places, _BATCH)):
        yield from map(bytes, source.__getitems__(batch))


def _tfrecords(path: str) -> Iterator[bytes]:
    """TFDS reads its default format only through TensorFlow. A record is framed by its length."""
    with open(path, "rb") as file:
        while header := file.read(12):
            length, _ = struct.unpack("<QI", header)
            record, _ = struct.unpack(f"<{length}sI", file.read(length + 4))
            yield record
