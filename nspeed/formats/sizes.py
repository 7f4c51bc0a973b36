"""Byte counts for people."""


def size_text(nbytes: int) -> str:
    """A size in decimal units, such as "278.4 MB"."""
    if nbytes >= 10**10:
        return f"{nbytes / 1e9:,.1f} GB"
    if nbytes >= 10**6:
        return f"{nbytes / 1e6:,.1f} MB"
    if nbytes >= 10**4:
        return f"{nbytes / 1e3:.1f} kB"
    return "1 byte" if nbytes == 1 else f"{nbytes:,} bytes"


def distinct_size_texts(first: int, second: int) -> tuple[str, str]:
    """Two sizes that a message compares, in bytes if rounding would make them look equal."""
    if size_text(first) == size_text(second):
        return f"{first:,} bytes", f"{second:,} bytes"
    return size_text(first), size_text(second)
