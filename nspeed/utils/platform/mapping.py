"""Maps files and plain memory, and reads a file at an offset."""

import mmap
import os
import sys
from contextlib import suppress
from typing import TypeAlias

if sys.platform == "win32":
    from nspeed.utils.platform import windows

Map: TypeAlias = mmap.mmap

MAP_ALIGNMENT = mmap.ALLOCATIONGRANULARITY
_LONGEST_READ = 1 << 30  # macOS refuses 2 GB at once, and Windows counts in 32 bits.


def map_file(descriptor: int, offset: int = 0, size: int = 0) -> Map:
    """A read-only map, which outlives the descriptor. The offset is a multiple of `MAP_ALIGNMENT`. Size 0 is all."""
    if sys.platform == "win32":
        # Python moves the file's position to 0 here, and a writer would go on from there.
        with open(windows.reopen(descriptor), "rb", buffering=0) as file:  # noqa: PTH123
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
    else:
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=offset)


def map_memory(size: int) -> Map:
    """Zeros, which take no memory until they are used."""
    # Linux rarely gives huge pages to shared memory. Windows would charge for a copy-on-write map twice.
    return mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)


def with_huge_pages(memory: Map) -> Map:
    """Every token reads all the weights, and huge pages save most of those TLB misses. Not every kernel has them."""
    if sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def without_huge_pages(memory: Map, start: int, size: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Fill a buffer of bytes, as far as the file goes, and return the count.

    It does not go by the file's position, which duplicates and forked children share.
    """
    count = 0
    while part := buffer[count : count + _LONGEST_READ]:
        if sys.platform == "win32":
            more = windows.read_at(descriptor, part, offset + count)
        else:
            more = os.preadv(descriptor, [part], offset + count)
        if not more:
            break
        count += more
    return count
