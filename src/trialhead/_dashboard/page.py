"""The page's files, and the HTML that loads them from a server or holds them itself."""

from __future__ import annotations

import base64
import functools
import json
import secrets
from html import escape
from pathlib import Path
from typing import Any

_STATIC = Path(__file__).with_name("static")
_ICON = "data:image/svg+xml;base64," + base64.b64encode((_STATIC / "logo.svg").read_bytes()).decode()


@functools.cache
def assets() -> dict[str, bytes]:
    """Every file that is served, by its path under static/."""
    paths = sorted(path for path in _STATIC.rglob("*") if path.suffix in (".js", ".css"))
    return {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}


def served_page(is_single: bool) -> str:
    links = [f'<link rel="stylesheet" href="static/{name}">' for name in _named(".css")]
    # Without these, the browser would learn of the modules one level at a time.
    links += [f'<link rel="modulepreload" href="static/{name}">' for name in _named(".js")]
    return _page("trialhead", "'self'", "'self'", "".join(links), {"th/": "./static/"}, is_single)


def standalone_page(title: str, answers: dict[str, Any]) -> str:
    files = assets()
    style = "<style>" + "".join(files[name].decode() for name in _named(".css")) + "</style>"
    held = f'<script type="application/json" id="answers">{_script_json(answers)}</script>'
    modules = {f"th/{name}": _data_url(files[name]) for name in _named(".js")}
    return _page(title, "data:", "'none'", style + held, modules, True)


def _named(suffix: str) -> list[str]:
    return [name for name in assets() if name.endswith(suffix)]


def _data_url(script: bytes) -> str:
    return "data:text/javascript;charset=utf-8;base64," + base64.b64encode(script).decode()


def _script_json(value: Any) -> str:
    """With no "<" in it, no text can end its element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _page(title: str, source: str, connect: str, head: str, modules: dict[str, str], is_single: bool) -> str:
    nonce = secrets.token_urlsafe(16)
    # The browser refuses every request to another site.
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}' {source}; style-src 'unsafe-inline' {source}; "
        f"img-src data:; connect-src {connect}; base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title>
<link rel="icon" href="{_ICON}">
<script nonce="{nonce}" type="importmap">{_script_json({"imports": modules})}</script>
{head}
</head>
<body aria-busy="true"{" data-single" * is_single}>
<noscript>This page needs JavaScript.</noscript>
<script nonce="{nonce}" type="module">import "th/app.js";</script>
</body>
</html>
"""
