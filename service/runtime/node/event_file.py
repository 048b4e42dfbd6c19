"""Reads the scalars in a TensorBoard event file that is still being written.

The file is a sequence of records: 8 bytes of length, their checksum, an `Event` in protobuf's encoding, and
its checksum. Fields are read by their numbers, because importing tensorboardX's classes would import torch.
"""

import os
import stat
import struct
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_LONGEST_RECORD = 256 << 10
"""A longer record holds pictures or a graph, and is passed over unread."""

# Field numbers, by message.
_EVENT_TIME, _EVENT_STEP, _EVENT_SUMMARY = 1, 2, 5
_SUMMARY_VALUE = 1
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_DTYPE, _TENSOR_SHAPE, _TENSOR_CONTENT = 1, 2, 4
_SHAPE_DIMENSION = 2
_FLOAT_TYPES = {1: ("<f", 5), 2: ("<d", 6)}
"""For the dtypes float and double: the layout, and the tensor's field that lists such numbers."""


class Damaged(Exception):
    """The file cannot be read past its present offset."""


class EventFile:
    """A file that was begun before the time `since` has no scalars: it is a copy of some other run's."""

    def __init__(self, path: Path, since: float) -> None:
        self._path = path
        self._since = since
        self._offset = 0
        self._is_old = False

    def read(self) -> Iterator[tuple[int, dict[str, float]]]:
        """The step and scalars of each whole record that is new. Raises `OSError` or `Damaged`."""
        if self._is_old:
            return
        # Without O_NONBLOCK, a pipe of this name would hold the supervisor for ever.
        with open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return
            if status.st_size < self._offset:  # A new writer has taken the same name.
                self._offset = 0
            try:
                yield from self._read_records(file, status.st_size)
            except (DecodeError, struct.error, TypeError, ValueError):
                raise Damaged from None

    def _read_records(self, file: BinaryIO, size: int) -> Iterator[tuple[int, dict[str, float]]]:
        while self._offset + _HEADER.size <= size:
            file.seek(self._offset)
            length, checksum = _HEADER.unpack(header := file.read(_HEADER.size))
            _verify(header[:8], checksum)
            if (end := self._offset + _HEADER.size + length + _CHECKSUM.size) > size:
                return
            step = 0
            scalars: dict[str, float] = {}
            if length <= _LONGEST_RECORD:
                event = dict(_fields(record := file.read(length)))
                if self._offset == 0 and 0 < _time_of(event) < self._since:
                    self._is_old = True
                    return
                step, scalars = int(event.get(_EVENT_STEP, 0)), _scalars_in(event)
                if scalars:
                    _verify(record, *_CHECKSUM.unpack(file.read(_CHECKSUM.size)))
            self._offset = end
            yield step, scalars


def _time_of(event: dict[int, Any]) -> float:
    return float(struct.unpack("<d", struct.pack("<Q", event.get(_EVENT_TIME, 0)))[0])


def _scalars_in(event: dict[int, Any]) -> dict[str, float]:
    scalars = {}
    for number, encoded in _fields(event.get(_EVENT_SUMMARY, b"")):
        if number == _SUMMARY_VALUE and (scalar := _scalar_in(value := dict(_fields(encoded)))) is not None:
            scalars[str(value.get(_VALUE_TAG, b""), errors="replace")] = scalar
    return scalars


def _scalar_in(value: dict[int, Any]) -> float | None:
    """torch and tensorboardX write a plain float. TensorFlow and Keras write a tensor without dimensions."""
    if _VALUE_SIMPLE in value:
        return float(struct.unpack("<f", struct.pack("<I", value[_VALUE_SIMPLE]))[0])
    tensor = dict(_fields(value.get(_VALUE_TENSOR, b"")))
    shape = dict(_fields(tensor.get(_TENSOR_SHAPE, b"")))
    if (dtype := tensor.get(_TENSOR_DTYPE)) not in _FLOAT_TYPES or _SHAPE_DIMENSION in shape:
        return None
    layout, listed = _FLOAT_TYPES[dtype]
    content = tensor.get(_TENSOR_CONTENT) or tensor.get(listed)
    return float(struct.unpack(layout, content)[0]) if content else 0.0


def _fields(message: bytes) -> list[tuple[int, Any]]:
    return [(field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(message))]


_CRC32C = [reduce(lambda crc, _: crc >> 1 ^ 0x82F63B78 * (crc & 1), range(8), byte) for byte in range(256)]


def _verify(data: bytes, masked_checksum: int) -> None:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != masked_checksum:
        raise Damaged
