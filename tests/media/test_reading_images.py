"""Pictures read as they look, from any source, and what cannot be read is named."""

import base64
import io
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageOps

from nspeed.errors import InputError
from nspeed.media import sources
from nspeed.media.images import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = PIXELS[..., 0]
GREY_AS_RGB = np.stack([GREY] * 3, axis=-1)


def saved(image, kind="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_reads(source, expected, within=0):
    np.testing.assert_allclose(np.asarray(read_image(source), int), expected, rtol=0, atol=within)


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "no suffix").write_bytes(data := saved(PIXELS))
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    arrays = (PIXELS, PIXELS.transpose(2, 0, 1), PIXELS / 255, PIXELS.astype(int), PIXELS.astype(np.uint16) * 257)
    for source in (path, str(path), data, io.BytesIO(data), url, Image.open(path), *arrays):
        assert_reads(source, PIXELS)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright_once(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(PIXELS, kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[:2] == ((9, 6) if orientation > 4 else (6, 9))
    for source in (data, Image.open(io.BytesIO(data)), read_image(data)):
        assert_reads(source, expected)


def test_what_is_transparent_is_white():
    alpha = PIXELS[..., 1:2]
    assert_reads(saved(np.dstack([PIXELS, alpha])), PIXELS * (alpha / 255) + (255 - alpha), within=1)
    assert_reads(saved(np.dstack([GREY, alpha])), GREY_AS_RGB * (alpha / 255) + (255 - alpha), within=1)
    indexed = Image.fromarray(np.array([[0, 1]], np.uint8))
    indexed.putpalette([10, 20, 30, 40, 50, 60])
    for kind in ("PNG", "GIF"):
        assert_reads(saved(indexed, kind, transparency=1), [[[10, 20, 30], [255, 255, 255]]])


def test_grey_of_any_depth_keeps_its_levels():
    deep = GREY.astype(np.uint16) * 257
    floats = saved((GREY / 255).astype(np.float32), "TIFF")
    for source in (saved(GREY), GREY, saved(deep), saved(deep, "TIFF"), saved(deep, "PPM"), floats):
        assert_reads(source, GREY_AS_RGB)
    assert_reads(saved(GREY > 127), (GREY_AS_RGB > 127) * 255)
    assert_reads(saved(np.full((1, 1), 200, np.uint16), "PPM"), [[[1, 1, 1]]])


@pytest.mark.parametrize("white", [255, 1023, 4095])
def test_sixteen_bits_that_hold_fewer_are_not_dark(white):
    shallow = np.rint(GREY * (white / 255)).astype(np.uint16)
    for source in (shallow, saved(shallow), saved(shallow, "TIFF")):
        assert_reads(source, GREY_AS_RGB)


@pytest.mark.parametrize("options", [{}, {"icc_profile": b"no profile"}])
def test_inks_become_light(options):
    assert_reads(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", **options), [[[255, 0, 0]] * 8] * 8, 2)


def claiming(width, height):
    """A small PNG whose header states another size."""
    data = saved(PIXELS)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not JPEG, PNG"),
        (saved(PIXELS, "EPS"), "is not JPEG, PNG"),
        (saved(PIXELS)[:100], "cut short"),
        (claiming(12_000, 12_000), "million pixels"),
        (claiming(100_000, 100_000), "million pixels"),
        (Image.new("RGB", (0, 5)), "no pixels"),
        (np.zeros((7, 7, 7)), "shape"),
        (PIXELS / 127.5 - 1, "not normalised"),
        (np.full((2, 2), np.nan), "values from nan"),
        (17, "not 17"),
        (io.StringIO("text"), "open as text"),
        ("data:image/png;base64,a", "base64 is damaged"),
        ("s3://bucket/photo.png", "starts with http"),
        (".", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_is_no_picture_is_refused(source, words):
    with pytest.raises(InputError, match=words):
        read_image(source)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(sources.MAX_BYTES + 1)
    with pytest.raises(InputError, match=r"huge\.png is too large"):
        read_image(tmp_path / "huge.png")


@pytest.fixture
def site(monkeypatch, tmp_path):
    over = threading.Event()
    (tmp_path / "local.png").write_bytes(saved(PIXELS))
    targets = {"/moved": "/a%20photo.png", "/to-file": (tmp_path / "local.png").as_uri(), "/loop": "/loop"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if path == "/silent":
                over.wait()
                return
            self.send_response(302 if path in targets else 404 if path == "/gone" else 200)
            if path in targets:
                self.send_header("Location", targets[path])
            if path == "/announced":
                self.send_header("Content-Length", str(10**12))
            self.end_headers()
            self.wfile.write(saved(PIXELS) if path == "/a%20photo.png" else bytes(2000) if path == "/long" else b"")
            while path == "/trickle" and not over.wait(0.01):
                self.wfile.write(b"x")

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        over.set()
        server.shutdown()


def test_a_url_is_fetched(site):
    for path in ("a photo.png", "moved"):
        assert_reads(f"{site}/{path}", PIXELS)


@pytest.mark.parametrize(
    ("path", "limit", "words"),
    [
        ("gone?key=secret", None, "gone cannot be fetched: the server answered with status 404"),
        ("to-file", None, "status 302"),
        ("loop", None, "status 302"),
        ("nothing", None, "is empty"),
        ("announced", None, "too large"),
        ("long", ("MAX_BYTES", 1000), "too large"),
        ("silent", ("SILENCE_S", 0.05), "took too long"),
        ("trickle", ("DOWNLOAD_S", 0.05), "took too long"),
    ],
)
def test_a_download_has_limits(site, monkeypatch, path, limit, words):
    if limit:
        monkeypatch.setattr(sources, *limit)
    with pytest.raises(InputError, match=words):
        read_image(f"{site}/{path}")


@pytest.mark.parametrize("start", [b"\0\0\0\x20ftypisom", b"\0\0\0\x14ftypqt  ", b"\x1aE\xdf\xa3", b"RIFF\n\0\0\0AVI "])
def test_a_video_is_refused_by_name(start):
    with pytest.raises(InputError, match="is a video"):
        read_image(start + bytes(64))
