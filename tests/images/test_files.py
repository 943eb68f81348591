"""Image files as people have them, and those that are refused."""

import base64
import struct
import zlib

import numpy as np
import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.images.sources import inline_bytes

from .seeing import encoded, noise

Image = pytest.importorskip("PIL.Image", reason="the vision extra is not installed")
rgb = pytest.importorskip("dflash2_mlx.images.pixels").rgb


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


def png_that_claims(width, height):
    data = bytearray(encoded(plain("L", 0)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(plain("RGB", "red"), "JPEG", progressive=True), (255, 0, 0)),
        (encoded(plain("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(plain("RGB", "red"), "JPEG", exif=b"Exif\0\0damaged"), (255, 0, 0)),
        (
            encoded(plain("RGB", "red"), "MPO", save_all=True, append_images=[plain("RGB", 0)]),
            (255, 0, 0),
        ),
        (
            encoded(plain("RGB", "red"), "GIF", save_all=True, append_images=[plain("RGB", 0)]),
            (255, 0, 0),
        ),
        (encoded(plain("P", 0), "GIF", transparency=0), (255, 255, 255)),
        (encoded(plain("RGBA", (0, 0, 0, 0)), "WEBP", lossless=True), (255, 255, 255)),
        (encoded(plain("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(plain("LA", (0, 0))), (255, 255, 255)),
        (encoded(plain("L", 100)), (100, 100, 100)),
        (encoded(plain("I;16", 100 * 257)), (100, 100, 100)),
        (encoded(plain("1", 1)), (255, 255, 255)),
    ],
    ids=range(12),
)
def test_colours(data, colour):
    np.testing.assert_allclose(rgb(data).getpixel((3, 3)), colour, atol=2)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_exif_turns_an_image_once(format):
    (exif := Image.Exif())[0x0112] = 6
    upright = rgb(rgb(encoded(noise(), format, exif=exif)))
    assert np.array_equal(upright, np.rot90(rgb(encoded(noise(), format)), -1))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a PNG"),
        (encoded(noise(), "TIFF"), "not a PNG"),
        (encoded(noise())[:900], "cut off"),
        (encoded(noise(), "JPEG")[:-200], "cut off"),
        # These have no pixels to decode, so only their headers can have refused them.
        (png_that_claims(9000, 9000), "over 80,000,000 pixels"),
        (png_that_claims(100_000, 100_000), "over 80,000,000 pixels"),
        (png_that_claims(1, 60_000), "200 times"),
    ],
    ids=range(7),
)
def test_refusals(data, cause):
    with pytest.raises(DFlashError, match=cause):
        rgb(data)


def test_base64_as_encoders_write_it():
    data = bytes(range(256))
    usual, lines = base64.b64encode(data).decode(), base64.encodebytes(data).decode()
    for text in (usual, lines, usual.rstrip("="), base64.urlsafe_b64encode(data).decode()):
        assert inline_bytes(text) == inline_bytes(f"data:image/png;base64,{text}") == data
    with pytest.raises(DFlashError, match="base64 is damaged"):
        inline_bytes("data:image/png;base64,é")
