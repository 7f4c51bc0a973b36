"""Names the files that people mistake for a GGUF model."""

HEAD_BYTES = 64

_OLDER_FORMATS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT"}
_CONVERT_FOLDER = "Give the checkpoint's folder instead, or convert that folder with ns-convert."


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def is_web_page(head: bytes) -> bool:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml"))


def describe_non_gguf(head: bytes) -> str:
    """What a file that starts with `head` is and what to do about it, in words that follow its name."""
    if older := _OLDER_FORMATS.get(head[:4]):
        return (
            f"is in the older {older} format (neural-speed's NE files, early llama.cpp), not GGUF. "
            "Convert the checkpoint again with ns-convert."
        )
    if is_lfs_pointer(head):
        return "is a Git LFS pointer, not the model itself. Fetch the model with `git lfs pull`."
    if is_web_page(head):
        return "is a web page, not a model. Download it again from the link to the raw file."
    if head[4:9] == b"\0\0\0\0{":
        return f"is a safetensors file, not GGUF. {_CONVERT_FOLDER}"
    if head.startswith(b"PK\3\4"):
        return f"is a zip archive or a PyTorch checkpoint, not GGUF. Unpack it if it is an archive. {_CONVERT_FOLDER}"
    return "is not a GGUF model file. Make one from a checkpoint with ns-convert."
