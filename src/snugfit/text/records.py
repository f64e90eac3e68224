"""TFRecord files of `tf.Example` messages that hold `inputs` and `targets` (docs/recipes/formats.md)."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from snugfit.errors import InputError
from snugfit.text.lines import IdPair

_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_HEADER_BYTES = _LENGTH.size + _CHECKSUM.size
_FEATURES = ("inputs", "targets")
# The part of tf.Example that holds whole numbers. On the wire, a map is a list of its entries.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Ids" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" field { name: "int64_list" number: 3 type_name: "Ids" } }
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def _example_type() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_type()


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_records(path: Path, pairs: Iterable[IdPair]) -> None:
    with path.open("wb") as file:
        for pair in pairs:
            example = _Example()
            for name, ids in zip(_FEATURES, pair, strict=True):
                example.features.feature.add(key=name).value.int64_list.value.extend(ids)
            payload = example.SerializeToString()
            length = _LENGTH.pack(len(payload))
            file.write(length + _checksum(length) + payload + _checksum(payload))


def read_records(path: Path, vocabulary_size: int) -> Iterator[IdPair]:
    def refusal(problem: str) -> InputError:
        return InputError(f"{path}: the record at offset {offset} {problem}")

    offset, size = 0, path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_HEADER_BYTES):
            if len(header) < _HEADER_BYTES:
                raise refusal(f"is truncated: the file ends at {size}")
            if _checksum(header[: _LENGTH.size]) != header[_LENGTH.size :]:
                raise refusal("has a bad checksum on its length: the file is damaged, or is not a shard")
            [length] = _LENGTH.unpack_from(header)
            if (end := offset + _HEADER_BYTES + length + _CHECKSUM.size) > size:
                raise refusal(f"is truncated: it runs to {end}, and the file ends at {size}")
            payload = file.read(length)
            if _checksum(payload) != file.read(_CHECKSUM.size):
                raise refusal("has a bad checksum: the file is damaged")
            try:
                entries = _Example.FromString(payload).features.feature
            except DecodeError:
                raise refusal("is not a tf.Example") from None
            features = {entry.key: entry.value.int64_list.value[:] for entry in entries}
            for name in _FEATURES:
                if not (ids := features.get(name)):
                    raise refusal(f"has no ids named {name!r}")
                if min(ids) < 0 or max(ids) >= vocabulary_size:
                    wrong = min(ids) if min(ids) < 0 else max(ids)
                    raise refusal(
                        f"has the id {wrong}, beyond the vocabulary of {vocabulary_size}: "
                        "the shards were made with another one"
                    )
            yield features["inputs"], features["targets"]
            offset = end
