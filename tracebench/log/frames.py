"""Compresses the cached values of a store, each as one zstd frame."""

import threading

import zstandard

from tracebench.log.chain import MAX_CHAIN_BYTES


class _Contexts(threading.local):
    """Creating a context takes longer than processing a small frame, and threads must not share one."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress_frame(content: bytes) -> bytes:
    return _contexts.compressor.compress(content)


def decompress_frame(frame: bytes, max_bytes: int = MAX_CHAIN_BYTES) -> bytes:
    """Return the content of `frame`. Raises ValueError or ZstdError if it is malformed or exceeds `max_bytes`."""
    if zstandard.frame_content_size(frame) > max_bytes:
        raise ValueError(f"it exceeds the limit of {max_bytes >> 20} MiB")
    return _contexts.decompressor.decompress(frame)
