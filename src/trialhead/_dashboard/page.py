"""The page's files, and the HTML that loads them from a server or holds them itself."""

from __future__ import annotations

import base64
import functools
import importlib.util
import json
import re
import secrets
from html import escape
from pathlib import Path
from typing import Any

from trialhead._model.errors import MissingExtraError

_STATIC = Path(__file__).with_name("static")
_PLOTLY = "plotly.min.js"
_ENDS_A_SCRIPT = re.compile("<(?=/script|!--)", re.IGNORECASE)
_ICON = "data:image/svg+xml;base64," + base64.b64encode((_STATIC / "logo.svg").read_bytes()).decode()


@functools.cache
def assets() -> dict[str, bytes]:
    """Every file that is served, by its path under static/."""
    plotly = importlib.util.find_spec("plotly")
    bundle = Path(plotly.origin).with_name("package_data") / _PLOTLY if plotly and plotly.origin else None
    if bundle is None or not bundle.is_file():
        raise MissingExtraError("The dashboard", "plotly", "dashboard")
    ours = sorted(path for path in _STATIC.rglob("*") if path.suffix in (".js", ".css"))
    return {_PLOTLY: bundle.read_bytes()} | {
        path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in ours
    }


def served_page(is_single: bool) -> str:
    links = "".join(f'<link rel="stylesheet" href="static/{name}">' for name in _named(".css"))
    # Without these, the browser would learn of the modules one level at a time.
    modules = (name for name in _named(".js") if name != _PLOTLY)
    links += "".join(f'<link rel="modulepreload" href="static/{name}">' for name in modules)
    scripts = [(f' async id="plotly" src="static/{_PLOTLY}"', "")]
    return _page("trialhead", "'self'", "'self'", links, scripts, {"th/": "./static/"}, is_single)


def standalone_page(title: str, answers: dict[str, Any]) -> str:
    files = assets()
    style = "<style>" + "".join(files[name].decode() for name in _named(".css")) + "</style>"
    scripts = [
        ("", _ENDS_A_SCRIPT.sub(r"\\x3C", files[_PLOTLY].decode())),
        (' type="application/json" id="answers"', _script_json(answers)),
    ]
    modules = {f"th/{name}": _data_url(files[name]) for name in _named(".js") if name != _PLOTLY}
    return _page(title, "data:", "'none'", style, scripts, modules, True)


def _named(suffix: str) -> list[str]:
    return [name for name in assets() if name.endswith(suffix)]


def _data_url(script: bytes) -> str:
    return "data:text/javascript;charset=utf-8;base64," + base64.b64encode(script).decode()


def _script_json(value: Any) -> str:
    """With no "<" in it, no text can end its element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _page(
    title: str,
    source: str,
    connect: str,
    styles: str,
    scripts: list[tuple[str, str]],
    modules: dict[str, str],
    is_single: bool,
) -> str:
    nonce = secrets.token_urlsafe(16)
    # Plotly sets styles inline. The browser refuses every request to another site.
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}' {source}; style-src 'unsafe-inline' {source}; "
        f"img-src data:; connect-src {connect}; base-uri 'none'; form-action 'none'"
    )
    import_map = f'<script nonce="{nonce}" type="importmap">{_script_json({"imports": modules})}</script>'
    scripts = [*scripts, (' type="module"', 'import "th/app.js";')]
    tags = "\n".join(f'<script nonce="{nonce}"{attributes}>{text}</script>' for attributes, text in scripts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title>
<link rel="icon" href="{_ICON}">
{import_map}
{styles}
</head>
<body aria-busy="true"{" data-single" * is_single}>
<noscript>This page needs JavaScript.</noscript>
{tags}
</body>
</html>
"""
