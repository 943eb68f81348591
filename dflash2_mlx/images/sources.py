"""An image file's bytes, from a path or from a request's inline data."""

import base64
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ..errors import DFlashError, UnusableMedia

DROPPED = "data:,dropped"  # the server puts it in place of data for which it has no room
_MAX_FILE_BYTES = 128 * 2**20


class SentData(NamedTuple):
    """What a request holds where an image's data belongs."""

    sent: object


def unusable(place: str, cause: str) -> DFlashError:
    return UnusableMedia("image", f"The image at {place} cannot be used. {cause}")


def file_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise DFlashError(
            f"{path!s:.200} cannot be read: {cause}. Give the path of an image on this machine."
        ) from None
    if len(data) > _MAX_FILE_BYTES:
        raise DFlashError(f"{path} is over {_MAX_FILE_BYTES // 2**20} MiB. Scale the image down.")
    return data


def inline_bytes(sent: object) -> bytes:
    """The bytes of a `data:` URL or of bare base64. Nothing is ever fetched or opened."""
    if sent == DROPPED:
        raise DFlashError("The conversation's images are too many bytes. Send smaller ones.")
    is_url = isinstance(sent, str) and sent[:5].lower() == "data:"
    if isinstance(sent, str):
        text = unquote(sent.partition(",")[2]) if is_url else sent
        # Encoders differ: some wrap lines, drop the padding, or use the alphabet for URLs.
        text = "".join(text.split()).rstrip("=")
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
        except ValueError:
            pass
    cause = "Its base64 is damaged" if is_url else "URLs, paths and file ids are not opened"
    raise DFlashError(f"{cause}. Send the image inline, like data:image/png;base64,iVBOR...")
