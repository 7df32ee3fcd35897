"""Bodies are stored compressed where that pays. Sizes and quotas stay those of the originals."""

import sys
import threading

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ZSTD = 1  # as the `compression` column has it
# A smaller body has too little repetition, and shares its page with many others anyway.
MIN_BYTES = 512
_WORTHWHILE_RATIO = 0.9
# It only removes repeats. So random text, such as hex, fails quickly, where higher levels would
# shrink it a little at a high price, to the writer and to each reader.
_LEVEL = -1


class _Compressors(threading.local):
    """Making a compressor costs as much as using it, so each thread keeps one."""

    def __init__(self) -> None:
        self.zstd = zstd.ZstdCompressor(level=_LEVEL)


_compressors = _Compressors()


def compress(body: bytes) -> tuple[bytes, int | None]:
    """What to store, and how it is compressed."""
    if len(body) >= MIN_BYTES:
        smaller = _compressors.zstd.compress(body, zstd.ZstdCompressor.FLUSH_FRAME)
        if len(smaller) <= len(body) * _WORTHWHILE_RATIO:
            return smaller, ZSTD
    return body, None


def decompress(stored: bytes, compression: int, max_bytes: int) -> bytes:
    """Raises ValueError if it is damaged. The bound keeps such a body from filling the memory."""
    if compression != ZSTD or max_bytes < 0:
        raise ValueError("no body is stored so")
    try:
        return zstd.ZstdDecompressor().decompress(stored, max_bytes)
    except zstd.ZstdError as error:
        raise ValueError(error) from None
