"""Puts the page together from the files in `web/` and from plotly's own package."""

import base64
import hashlib
import html
import string
from collections.abc import Mapping
from importlib import resources

_SCRIPTS = ["text", "table", "chart", "search", "gains", "headroom", "parallel", "why"]
_SCRIPTS += ["trial", "failures", "farm", "changes", "main"]


def _read(package: str, *path: str) -> str:
    return resources.files(package).joinpath(*path).read_text(encoding="utf-8")


def render(title: str, documents: Mapping[str, str] | None) -> str:
    """`documents` are encoded, by name. With None, the page asks its server for them."""
    web = ("tilefarm.dashboards", "web")
    scripts = {
        "plotly": _read("plotly", "package_data", "plotly.min.js"),
        "script": "\n".join(['"use strict";', *(_read(*web, f"{name}.js") for name in _SCRIPTS)]),
    }
    digests = (hashlib.sha256(text.encode()).digest() for text in scripts.values())
    allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    # The browser runs these two scripts alone, and loads nothing from anywhere else.
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
    policy += "img-src data: blob:" + ("; connect-src 'self'" if documents is None else "")
    embedded = (
        f'<script type="application/json" id="{html.escape(name)}">{text}</script>'
        for name, text in (documents or {}).items()
    )
    return string.Template(_read(*web, "page.html")).substitute(
        scripts,
        title=html.escape(title),
        policy=policy,
        style=_read(*web, "page.css"),
        documents="\n".join(embedded),
    )
