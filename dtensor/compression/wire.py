"""Numbers and byte strings, one after another. The reader trusts nothing."""

import math
import struct

VERSION = 1  # of the format


class Damaged(ValueError):
    """Bytes that no encoder wrote."""


class Writer(bytearray):
    def integers(self, *values: int) -> None:
        """Seven bits to a byte, lowest first (LEB128)."""
        for value in map(int, values):
            while value > 127:
                self.append(value & 127 | 128)
                value >>= 7
            self.append(value)

    def real(self, value: float) -> None:
        self.extend(struct.pack("<d", value))

    def block(self, content: bytes) -> None:
        self.integers(len(content))
        self.extend(content)


class Reader:
    def __init__(self, content: bytes) -> None:
        self._content, self._at = content, 0

    def take(self, count: int) -> bytes:
        if self._at + count > len(self._content):
            raise Damaged("it ends too soon")
        self._at += count
        return self._content[self._at - count : self._at]

    def integer(self, most: int, least: int = 0) -> int:
        value = 0
        for shift in range(0, 63, 7):
            (byte,) = self.take(1)
            value |= (byte & 127) << shift
            if byte < 128:
                break
        if not least <= value <= most:
            raise Damaged(f"it has {value} where {least} to {most} is allowed")
        return value

    def real(self) -> float:
        (value,) = struct.unpack("<d", self.take(8))
        if not math.isfinite(value):
            raise Damaged(f"it has {value} where a finite number belongs")
        return float(value)

    def block(self) -> bytes:
        return self.take(self.integer(len(self._content)))

    def finish(self) -> None:
        if self._at != len(self._content):
            raise Damaged("it goes on past its end")
