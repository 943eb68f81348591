"""An image as a viewer shows it: upright, in RGB, and with a backdrop behind what is clear."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageChops, UnidentifiedImageError

from ..errors import DFlashError
from .metadata import ORIENTATION, orientation, parted

MAX_PIXELS = 80_000_000  # above a 64-megapixel camera's, and below where Pillow warns
MAX_ASPECT = 200  # beyond it, a short side of one token would give the long side too many
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"It has over {MAX_PIXELS:,} pixels. Scale it down."
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_WHITE, _BLACK, _GREYS = 255, 0, (128, 80, 176)
_ALIKE = 40  # shades this close are hard to tell apart
_STRAY = 0.005  # a share of the outline that may be lost
_OPACITIES = (128, 24)  # at which outlines are traced: of solid ink, and of faint ink


def rgb(source: bytes | Image.Image) -> Image.Image:
    """Decodes a file's first frame, unless its header states a size over the limits."""
    try:
        image, lies = _opened(source) if isinstance(source, bytes) else _given(source)
        if lies in _TO_UPRIGHT:
            image = image.transpose(_TO_UPRIGHT[lies])
        image = _in_8_bits(image)
        if image.has_transparency_data and image.mode != "RGBA":
            image = image.convert("RGBA")
        image = _opaque(image)
        image.info = {}  # or it would be turned again
        return image
    except DFlashError:
        raise
    except Image.DecompressionBombError:
        raise DFlashError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise DFlashError("It is not a PNG, JPEG, WebP or GIF file. Convert it to one.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise DFlashError(f"It is cut off or damaged ({error!s:.80}). Save it again.") from None


def _opened(data: bytes) -> tuple[Image.Image, int]:
    """The stored pixels, and their orientation."""
    file, exif, xmp = parted(data)
    image = Image.open(BytesIO(file), "r", _FORMATS)
    _check_size(*image.size)
    image.load()
    info = image.info  # has a WebP's metadata
    return image, orientation(exif or info.get("exif", b""), xmp or info.get("xmp", b"")) or 1


def _given(image: Image.Image) -> tuple[Image.Image, int]:
    _check_size(*image.size)
    image.load()
    with suppress(Exception):  # viewers show an image whose EXIF is damaged
        return image, int(image.getexif()[ORIENTATION])
    return image, orientation(image.info.get("exif") or b"", b"") or 1


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DFlashError(_TOO_LARGE)
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise DFlashError(
            f"It is {width} by {height} pixels, and one side may be at most {MAX_ASPECT} times "
            "the other. Crop it."
        )


def _in_8_bits(image: Image.Image) -> Image.Image:
    if not image.mode.startswith("I;16"):
        return image
    # Pillow's own conversion clips at 255, which would turn nearly everything white.
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA" or image.getchannel("A").getextrema()[0] == 255:
        return image.convert("RGB")
    behind = Image.new("RGB", image.size, (backdrop(image),) * 3)
    behind.paste(image, mask=image)
    return behind


def backdrop(image: Image.Image) -> int:
    """A shade for behind an RGBA image: white, unless that would hide some of its outline.

    Only the outline counts, as white inside a dark shape shows on any backdrop.
    """
    shades, alpha = image.convert("L"), image.getchannel("A")
    outline = [0] * 256
    for least in _OPACITIES:
        ink = alpha.point([0] * least + [255] * (256 - least))
        edge = ImageChops.subtract(ink, ImageChops.offset(ink, 1, 1))
        outline = [sum(pair) for pair in zip(outline, shades.histogram(edge), strict=True)]
    if _near(_WHITE, outline) <= _STRAY * sum(outline):
        return _WHITE
    # All the ink counts here: black text that was smoothed against white has a light outline.
    if not _near(_BLACK, shades.histogram(ink)):
        return _BLACK
    return min(_GREYS, key=lambda grey: _near(grey, outline))


def _near(shade: int, histogram: list[int]) -> int:
    return sum(histogram[max(shade - _ALIKE, 0) : shade + _ALIKE + 1])
