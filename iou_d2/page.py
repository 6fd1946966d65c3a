"""Pieces of a self-contained HTML page. Text is escaped here, and nowhere else."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 72rem; padding: 0 1rem;
       color: #222; background: white }
.figures, .cards { display: grid; gap: 1rem 2.5rem;
                   grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }
.cards { gap: 1.2rem; grid-template-columns: repeat(auto-fill, minmax(min(15rem, 100%), 1fr)) }
h1, figcaption { overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-bottom: 0 }
p { color: #444; margin-top: .3rem } img { max-width: 100% }
figure { margin: 0 } figcaption { font-size: .85rem; white-space: pre-line }
.verdict { background: #f3f6fa; border-left: 4px solid #28a; padding: .1rem 1rem .4rem }
pre { background: #222; color: #eee; padding: .7rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
td:first-child { text-align: left; overflow-wrap: anywhere }
"""


def text(tag: str, content: str) -> str:
    return f"<{tag}>{escape(content)}</{tag}>"


def group(kind: str, parts: Iterable[str]) -> str:
    return f'<div class="{kind}">{"".join(parts)}</div>'


def image(content: bytes, description: str) -> str:
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def card(content: bytes, caption: str) -> str:
    return f"<figure>{image(content, caption)}{text('figcaption', caption)}</figure>"


def section(heading: str, advice: str, *parts: str) -> str:
    return f"<section>{text('h2', heading)}{text('p', advice)}{''.join(parts)}</section>"


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = (
        "".join(text("td", cell if isinstance(cell, str) else f"{cell:.1f}") for cell in row)
        for row in rows
    )
    head = "".join(text("th", header) for header in headers)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def document(title: str, parts: Iterable[str]) -> bytes:
    head = [
        f'<!doctype html><html lang="en"><meta charset="utf-8">{text("title", title)}',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
    ]
    return "\n".join([*head, text("h1", title), *parts, "</html>\n"]).encode(errors="replace")
