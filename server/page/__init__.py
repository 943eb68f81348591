"""The page: one document, so that no other route needs to be open without the key."""

from pathlib import Path
from string import Template

from fastapi.responses import HTMLResponse

# They become one module, in which each uses the names of those before it.
_SCRIPTS = ["common.js", "storage.js", "day.js", "chat.js"]
_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'"}


async def page() -> HTMLResponse:
    parts = {"style": _read("style.css"), "script": "\n".join(map(_read, _SCRIPTS))}
    return HTMLResponse(Template(_read("index.html")).substitute(parts), headers=_HEADERS)


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
