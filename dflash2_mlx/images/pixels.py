"""An image as a viewer shows it: upright, in RGB, and with white behind what is transparent."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import DFlashError

MAX_PIXELS = 80_000_000  # above a 64-megapixel camera's, and below where Pillow warns
MAX_ASPECT = 200  # beyond it, a short side of one token would give the long side too many
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"It has over {MAX_PIXELS:,} pixels. Scale it down."


def rgb(source: bytes | Image.Image) -> Image.Image:
    """Decodes a file's first frame, unless its header states a size over the limits."""
    try:
        image = Image.open(BytesIO(source), "r", _FORMATS) if isinstance(source, bytes) else source
        _check_size(*image.size)
        image.load()
        with suppress(Exception):  # viewers show an image whose EXIF is damaged
            image = ImageOps.exif_transpose(image)
        return _opaque(_in_8_bits(image))
    except DFlashError:
        raise
    except Image.DecompressionBombError:
        raise DFlashError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise DFlashError("It is not a PNG, JPEG, WebP or GIF file. Convert it to one.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise DFlashError(f"It is cut off or damaged ({error!s:.80}). Save it again.") from None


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
    if not image.has_transparency_data:
        return image.convert("RGB")
    image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
