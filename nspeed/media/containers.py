"""Decodes a sound file with PyAV, to its last byte.

FFmpeg stops where a header says that the sound ends. So files that were joined are handed to it one by one, and the
size in a WAV or AIFF header is corrected on the way.
"""

import io
import re
import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import IO, Any, TypeAlias, cast

import av
import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError

Piece: TypeAlias = tuple[int, NDArray[Any]]  # A rate, and samples as [frames, channels].

_FORMATS = "WAV, FLAC, MP3, OGG, AIFF, M4A or WebM"
# Playlists and scripts, such as HLS and concat, name further files and URLs, and so may a track of an MP4 file.
# FFmpeg gets no demuxer for the former, and no protocol with which to open anything.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,mp3,aac,ogg,mov,matroska,asf,amr",
    "protocol_whitelist": "none",
}
# Tags may lie between the frames of these, and the decoder cannot tell a tag from damage.
_BARE_STREAMS = ("mp3", "aac")
_LEAST_GAP_S = 0.5  # Timestamps jitter by far less.
_LOUDEST_GLITCH = 4  # A bare stream has no checksums, so a damaged frame may decode to any value.
_MOST_TRAILING_BYTES = 1 << 14  # For tags. An index of packets takes a share of the file as well.

_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"R(?:IFF|IFX|F64).{4}WAVE",
        rb"FORM.{4}AIF[FC]",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"OggS\0\x02\0{8}.{12}\x01(.)",
        rb"\0\0\0.ftyp[ -~]{4}",
        rb"\x1aE\xdf\xa3.{1,8}B\x86\x81\x01",
    )
]
_SIGNATURE_BYTES = 32
_SCAN_BYTES = 1 << 16
_CHUNK = re.compile(rb"\0?([ -~]{4})(.{4})", re.DOTALL)  # Not every writer pads a chunk of odd size.
_TAGS = (b"ID3", b"TAG", b"APET", b"LIST")


class _Part(io.RawIOBase):
    """A range of a file's bytes, as a file. `patch` is an offset, and the bytes to show there."""

    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        self._file, self._start, self._at = file, start, 0
        self.size = stop - start
        self.patch = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self.bytes_at(self._at, self.size if size < 0 else size)
        self._at += len(data)
        return data

    def bytes_at(self, at: int, count: int) -> bytes:
        self._file.seek(self._start + min(at, self.size))
        data = self._file.read(max(0, min(count, self.size - at)))
        where, shown = self.patch[0] - at, self.patch[1]
        if -len(shown) < where < len(data):
            return (data[: max(where, 0)] + shown[max(-where, 0) :] + data[where + len(shown) :])[: len(data)]
        return data


def _borders(whole: _Part) -> Iterator[int]:
    """The file's two ends, and between them each place where a header like its first one begins."""
    yield 0
    head = whole.bytes_at(0, _SIGNATURE_BYTES)
    if signature := next((one for one in _SIGNATURES if one.match(head)), None):
        same_file = 0
        for at in range(0, whole.size, _SCAN_BYTES):
            for found in signature.finditer(whole.bytes_at(at, _SCAN_BYTES + _SIGNATURE_BYTES)):
                if found.start() < _SCAN_BYTES:
                    if at + found.start() != same_file:
                        yield at + found.start()
                    # An Ogg file opens with one such page for each of its tracks, and the group is the page's size.
                    same_file = at + found.end() + (ord(found[1]) if signature.groups else 0)
    yield whole.size


def _correct_size(part: _Part) -> None:
    """A recorder that streams, or is stopped, leaves too small a size. Then more samples follow, and not chunks."""
    kind = part.bytes_at(0, 4)
    if kind not in (b"RIFF", b"RF64", b"RIFX", b"FORM"):
        return
    usual = struct.Struct("<I" if kind in (b"RIFF", b"RF64") else ">I")
    at, correction = 12, None
    while at + 1 < part.size:
        head = part.bytes_at(at, 9)
        if correction and head.removeprefix(b"\0").startswith(_TAGS):
            return
        if not (chunk := _CHUNK.match(head)):
            break
        start, (size,) = at + chunk.end(), usual.unpack(chunk[2])
        if correction is None and chunk[1] in (b"data", b"SSND"):
            where, field = (28, struct.Struct("<Q")) if kind == b"RF64" else (start - 4, usual)
            (size,) = field.unpack(part.bytes_at(where, field.size).ljust(field.size))
            # The largest size stands for "to the end", as a WAV file of more than 4 GB needs.
            correction = where, field.pack(min(part.size - start, 256**field.size - 1))
        elif start + size > part.size:
            break
        at = start + size
    if correction and at + 1 < part.size:
        part.patch = correction


def _track(container: av.container.InputContainer, name: str) -> av.AudioStream:
    tracks = container.streams.audio
    if not tracks:
        raise InputError(f"{name} has no sound track.")
    chosen = [track for track in tracks if track.disposition & av.stream.Disposition.default] or tracks
    if len(chosen) > 1:
        raise InputError(f"{name} has {len(tracks)} sound tracks, and no single default. Save one as its own file.")
    if chosen[0].codec_context is None:
        raise InputError(f"{name} is damaged, or its codec is unknown. Convert it to WAV or FLAC.")
    return chosen[0]


def _codec(track: av.AudioStream, part: _Part) -> av.AudioCodecContext:
    """FFmpeg takes the samples of a big-endian WAV file for little-endian ones."""
    own = track.codec_context
    if part.bytes_at(0, 4) != b"RIFX" or not re.fullmatch("pcm_.*le", own.name):
        return own
    swapped = cast(av.AudioCodecContext, av.CodecContext.create(f"{own.name[:-2]}be", "r"))
    swapped.sample_rate, swapped.layout = own.sample_rate, own.layout
    return swapped


class _Decoder:
    def __init__(self, name: str) -> None:
        self._name = name
        self.seconds = 0.0
        self.missing_s = 0.0

    def pieces(self, part: _Part) -> Iterator[Piece]:
        with av.open(part, "r", container_options=_OPTIONS, metadata_errors="replace") as container:
            is_bare = container.format.name in _BARE_STREAMS
            origin = None  # The timestamp that stands for 0 s.
            for frame in self._frames(container, part):
                if frame.time is not None and not is_bare:
                    if origin is not None and (gap := frame.time - origin - self.seconds) > _LEAST_GAP_S:
                        # Silence keeps the later times right. However long it is, it takes no memory.
                        yield frame.rate, np.broadcast_to(np.float32(0), (round(min(gap, 1e6) * frame.rate), 1))
                        self.seconds, self.missing_s = self.seconds + gap, self.missing_s + gap
                    origin = frame.time - self.seconds
                samples = frame.to_ndarray()
                if is_bare and samples.dtype.kind == "f":
                    samples = samples.clip(-_LOUDEST_GLITCH, _LOUDEST_GLITCH)
                yield frame.rate, samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
                self.seconds += frame.samples / frame.rate

    def _frames(self, container: av.container.InputContainer, part: _Part) -> Iterator[av.AudioFrame]:
        track, kind, start = _track(container, self._name), container.format.name, self.seconds
        codec, end = _codec(track, part), 0
        damage = None  # In the last packet, it only means that the file was cut short.
        for packet in container.demux(track):
            end = max(end, (packet.pos or 0) + packet.size)
            try:
                frames = codec.decode(packet)
            except av.FFmpegError as error:
                damage = error
                continue
            if frames and damage and kind not in _BARE_STREAMS:
                raise damage
            yield from frames
        # Only FLAC states an exact length, which tells that sound is missing.
        if damage and kind == "flac" and self.seconds - start + 0.01 < (container.duration or 0) / av.time_base:
            raise damage
        if kind in ("caf", "w64") and part.size - end > _MOST_TRAILING_BYTES + part.size // 20:
            raise InputError(f"{self._name} is damaged: it holds more than its header says. Save it again as WAV.")


def decoded(file: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[Piece]:
    """The sound of a seekable file. Its rate and its channels may change along the way."""
    decoder = _Decoder(name)
    file.seek(0, io.SEEK_END)
    try:
        for start, stop in pairwise(_borders(_Part(file, 0, file.tell()))):
            _correct_size(part := _Part(file, start, stop))
            yield from decoder.pieces(part)
    except av.FFmpegError:
        if decoder.seconds:
            raise InputError(f"{name} is damaged or cut short after {decoder.seconds:.0f} s.") from None
        raise InputError(f"{name} is damaged, or is not {_FORMATS}. Convert it to one of those.") from None
    if decoder.missing_s:
        warn(f"{name} has gaps of {decoder.missing_s:.1f} s in all, which are taken for silence.")
