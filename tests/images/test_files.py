"""Image files as people have them, and those that are refused."""

import base64
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.images.sources import inline_bytes

from .seeing import encoded, noise

Image = pytest.importorskip("PIL.Image", reason="the vision extra is not installed")
rgb = pytest.importorskip("dflash2_mlx.images.pixels").rgb
PngInfo = pytest.importorskip("PIL.PngImagePlugin").PngInfo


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


@pytest.mark.parametrize("lies", range(10))
def test_every_orientation_is_read_as_pillow_reads_it(lies):
    from PIL.ImageOps import exif_transpose

    (exif := Image.Exif())[0x0112] = lies
    data = encoded(noise(), exif=exif)
    expected = exif_transpose(Image.open(BytesIO(data)))
    assert np.array_equal(rgb(data), expected)
    assert np.array_equal(rgb(Image.open(BytesIO(data))), expected)


def exif_with(tag, kind, count, value):
    """The orientation 6, and one other tag."""
    tags = sorted([(0x0112, 3, 1, b"\6"), (0x0128, 3, 1, b"\2"), (tag, kind, count, value)])
    entries = b"".join(struct.pack("<HHI4s", *each) for each in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def png_text(key, text, add=PngInfo.add_itxt, zip=True):
    add(info := PngInfo(), key, text, zip=zip)
    return {"pnginfo": info}


XMP, XMP_KEY, PADDING = '<x tiff:Orientation="6"/>', "XML:com.adobe.xmp", " " * 1_300_000
ODD_TAGS = [
    exif_with(0x011A, 2, 3, b"72"),  # a resolution as text
    exif_with(0x011A, 2, 2, b"7"),
    exif_with(0x010F, 2, 99, b"\xff\xff"),  # a maker's name beyond the end
]
RAW_PROFILE = f"\nexif\n 50\n{ODD_TAGS[0].hex()}\n"


@pytest.mark.parametrize(
    ("format", "metadata", "turns"),
    [
        *((format, {"exif": exif}, 1) for format in ("JPEG", "PNG", "WEBP") for exif in ODD_TAGS),
        ("JPEG", {"xmp": XMP.encode()}, 1),
        ("WEBP", {"xmp": XMP.encode()}, 1),
        ("PNG", png_text(XMP_KEY, XMP, zip=False), 1),
        ("PNG", png_text(XMP_KEY, PADDING + XMP), 1),
        ("PNG", png_text("Raw profile type exif", RAW_PROFILE, PngInfo.add_text), 1),
        ("PNG", png_text("Comment", PADDING + XMP), 0),
        ("PNG", {"icc_profile": PADDING.encode()}, 0),
    ],
)
def test_odd_metadata_changes_only_the_orientation(format, metadata, turns):
    expected = np.rot90(Image.open(BytesIO(encoded(noise(), format))), -turns)
    assert np.array_equal(rgb(encoded(noise(), format, **metadata)), expected)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
@pytest.mark.parametrize("inks", [[255], [0], [235], [0, 255], [0, 128, 255]], ids=str)
def test_any_ink_shows_on_a_clear_background(format, inks):
    image = Image.new("RGBA", (40, 12), (inks[0],) * 3 + (0,))
    for index, ink in enumerate(inks):
        image.paste((ink, ink, ink, 255), (4 + 10 * index, 2, 8 + 10 * index, 10))
    shown = rgb(encoded(image, format, lossless=True)).convert("L")
    assert [shown.getpixel((5 + 10 * index, 5)) for index in range(len(inks))] == inks
    least = {1: 230, 2: 120, 3: 45}[len(inks)]
    assert all(abs(shown.getpixel((0, 0)) - ink) > least for ink in inks)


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
