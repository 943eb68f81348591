"""What to put behind a transparent image, so that nothing drawn on it disappears."""

from PIL import Image, ImageChops

_WHITE, _BLACK, _GREYS = 255, 0, (128, 80, 176)
_ALIKE = 40  # shades this close are hard to tell apart
_STRAY = 0.005  # a share of the outline that may be lost
_OPACITIES = (128, 24)  # at which outlines are traced: of solid ink, and of faint ink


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
