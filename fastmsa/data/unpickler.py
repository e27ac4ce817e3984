"""Reads a pickle of arrays without running its code and without loading its arrays.

A pickle names the functions that rebuild its objects. None is imported here: NumPy's few are
answered by stand-ins that only record where an array's bytes lie, and any other name is refused.
NumPy never sees a state from the file, so a forged one cannot turn bytes into pointers.
"""

import codecs
import io
import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastmsa.data.frames import scratch_file
from fastmsa.data.stored_array import Payload, StoredArray
from fastmsa.errors import InputError

_LARGEST_IN_MEMORY = 255
_CHUNK_BYTES = 1 << 20
# Ways to make an object that bypass REDUCE. No array needs them.
_REFUSED_OPCODES = (
    pickle.INST + pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.PERSID + pickle.BINPERSID
) + (pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.NEXT_BUFFER)


@contextmanager
def open_pickle(path: Path) -> Iterator[Any]:
    """Yield the file's content, with a `StoredArray` for each array, readable inside the block."""
    with ExitStack() as files:
        try:
            content = _Unpickler(files.enter_context(path.open("rb")), files).load()
        except (InputError, OSError):
            raise
        except EOFError:
            raise InputError("the file is truncated; download or copy it again") from None
        except Exception as error:  # a damaged stream can fail in any way, as pickle's docs say
            raise InputError(f"not a pickle, or a damaged one ({error!s:.80})") from None
        yield content


class _Dtype:
    """A plain type of number, text or object. `value` is None for any other."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        code = _name(code)
        self.value = np.dtype(code) if re.fullmatch(r"[biufSUO]\d+", code) else None

    def restore(self, state: tuple[Any, ...]) -> None:
        if self.value is not None and (order := _name(state[1])) in ("<", ">"):
            self.value = self.value.newbyteorder("<" if order == "<" else ">")


def _name(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode("ascii")  # Python 2 wrote bytes


def _payload(data: Any) -> Any:
    return Payload(io.BytesIO(data), 0, len(data)) if isinstance(data, bytes) else data


def _frombuffer(
    data: Any, dtype: _Dtype, shape: Any, order: str, axes: Any = None, *, into: Any = None
) -> StoredArray:
    array = StoredArray() if into is None else into
    shape, axes = tuple(shape), tuple(range(len(shape)) if axes is None else axes)
    if order == "F" and not isinstance(data, list):  # objects are always listed in C order
        shape, axes = shape[::-1], axes[::-1]
    array.describe(_payload(data), dtype.value, shape, axes)
    return array


def _scalar(dtype: _Dtype, data: Any) -> Any:
    if dtype.value is None:
        return None
    if dtype.value.itemsize == 0:
        return ""
    return np.asarray(_frombuffer(data, dtype, (), "C")).item()


def _encode(text: Any, _encoding: str) -> Any:
    """Protocol 2 has no bytes: it stores them as text, to be encoded as Latin-1."""
    return text if isinstance(text, Payload) else text.encode("latin1")


_STAND_INS: dict[str, Any] = {
    "numpy.ndarray": None,  # only ever an argument of `_reconstruct`
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: StoredArray(),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _frombuffer,
    "_codecs.encode": _encode,
    "__builtin__.bytes": lambda: b"",  # how protocol 2 spells an empty array's data
}


class _Unpickler(pickle._Unpickler):
    """The standard library's unpickler in Python, the one whose opcodes can be replaced."""

    def __init__(self, file: IO[bytes], files: ExitStack) -> None:
        super().__init__(file, encoding="bytes")
        self.file, self.files = file, files
        self.size = os.fstat(file.fileno()).st_size
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append = self.stack.append
        self.proto = 0

    def load(self) -> Any:
        standard: dict[int, Callable[..., Any]] = self.dispatch
        handlers: dict[int, Callable[[], Any]] = {
            code: partial(handler, self) for code, handler in standard.items()
        }
        handlers |= dict.fromkeys(_REFUSED_OPCODES, self.refuse_object)
        handlers |= {
            pickle.FRAME[0]: partial(self.read, 8),  # frames are only a hint for buffering
            pickle.READONLY_BUFFER[0]: lambda: None,
            pickle.BUILD[0]: self.build,
            pickle.BINSTRING[0]: partial(self.skip_bytes, 4),
            pickle.BINBYTES[0]: partial(self.skip_bytes, 4),
            pickle.BINBYTES8[0]: partial(self.skip_bytes, 8),
            pickle.BYTEARRAY8[0]: partial(self.skip_bytes, 8),
            pickle.BINUNICODE[0]: self.read_text,
        }
        while (code := self.read(1)) != pickle.STOP:
            if code[0] not in handlers:
                raise ValueError(f"unexpected byte at position {self.file.tell() - 1}")
            handlers[code[0]]()
        return self.stack.pop()

    def read(self, size: int) -> bytes:
        if size > self.size or len(data := self.file.read(size)) < size:
            raise EOFError
        return data

    def readline(self) -> bytes:
        if not (line := self.file.readline()).endswith(b"\n"):
            raise EOFError
        return line

    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if wanted not in _STAND_INS:
            raise InputError(
                f"the pickle asks for {wanted[:60]!r}, which could run code and was refused; "
                "only NumPy arrays, lists, dicts, numbers and text are read"
            )
        return _STAND_INS[wanted]

    def refuse_object(self) -> None:
        raise InputError("not a pickle of arrays: it asks for another object, which was refused")

    def build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _Dtype):
            target.restore(state)
        elif isinstance(target, StoredArray):
            shape, dtype, fortran, data = state[-4:]
            _frombuffer(data, dtype, shape, "F" if fortran else "C", into=target)
        else:
            raise ValueError("it sets the state of something that is no array")

    def skip_bytes(self, length_bytes: int) -> None:
        size = int.from_bytes(self.read(length_bytes), "little")
        if size <= _LARGEST_IN_MEMORY:
            self.append(self.read(size))
            return
        if (offset := self.file.tell()) + size > self.size:
            raise EOFError
        self.file.seek(offset + size)
        self.append(Payload(self.file, offset, size))

    def read_text(self) -> None:
        size = int.from_bytes(self.read(4), "little")
        if size <= _LARGEST_IN_MEMORY or not self.stack or self.stack[-1] is not _encode:
            self.append(self.read(size).decode("utf-8", "surrogatepass"))
            return
        # An array of protocol 2. Its rows lie at no fixed places until it is decoded.
        chunks = (self.read(min(_CHUNK_BYTES, left)) for left in range(size, 0, -_CHUNK_BYTES))
        offset = self.decoded.seek(0, os.SEEK_END)
        for text in codecs.iterdecode(chunks, "utf-8"):
            self.decoded.write(text.encode("latin1"))
        self.append(Payload(self.decoded, offset, self.decoded.tell() - offset))

    @cached_property
    def decoded(self) -> IO[bytes]:
        return self.files.enter_context(scratch_file())
