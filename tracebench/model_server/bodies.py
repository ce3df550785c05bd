"""Collects a copy of a forwarded body, and removes its content encoding, within a size limit."""

import zlib
from typing import NamedTuple
lazy from compression import zstd

lazy import brotli

MAX_BODY_BYTES = 64 << 20
"""The limit of a stored body, before and after decompression. A larger body is still forwarded whole."""
# Each member copies the remaining input, so an unlimited number would take quadratic time.
_MAX_MEMBERS = 100_000
_GZIP_OR_ZLIB_HEADER = 32 + zlib.MAX_WBITS


class StoredBody(NamedTuple):
    data: bytes
    encoding: str
    """The encoding that `data` still has."""
    truncated: bool


class BodyBuffer:
    """The first `MAX_BODY_BYTES` of a body whose Content-Encoding header is `encoding`."""

    def __init__(self, encoding: str = "") -> None:
        self.encoding = encoding
        self._data = bytearray()

    def append_chunk(self, chunk: bytes) -> None:
        self._data += chunk[: MAX_BODY_BYTES + 1 - len(self._data)]

    def decode_body(self) -> StoredBody:
        """Return the body without its encoding, or unchanged if that is unknown or the data is not valid in it."""
        data, encoding = bytes(self._data), self.encoding
        truncated = len(data) > MAX_BODY_BYTES
        if not data or encoding.lower() in ("", "identity"):
            encoding = ""
        elif decompressed := _decompress_body(data, encoding.lower()):
            data, encoding = decompressed, ""
        return StoredBody(data[:MAX_BODY_BYTES], encoding, truncated or len(data) > MAX_BODY_BYTES)


def _decompress_body(data: bytes, encoding: str) -> bytes | None:
    """Return as much of `data` as can be decompressed, up to just over the limit, or None if it is invalid."""
    try:
        if encoding == "br":
            return bytes(brotli.Decompressor().process(data, output_buffer_limit=MAX_BODY_BYTES + 1))
        if encoding not in ("gzip", "x-gzip", "deflate", "zstd"):
            return None
        output = bytearray()
        for _ in range(_MAX_MEMBERS):
            decompressor = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_GZIP_OR_ZLIB_HEADER)
            output += decompressor.decompress(data, MAX_BODY_BYTES + 1 - len(output))
            data = decompressor.unused_data
            if not data or len(output) > MAX_BODY_BYTES:
                return bytes(output)
    except zlib.error, zstd.ZstdError, brotli.error:
        pass
    return None
