"""HTML builders that escape their input. Label values must never go through Streamlit Markdown."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import streamlit as st
from markupsafe import Markup

from cachewatch_analysis.formatting import UNKNOWN_VALUE_TEXT

type StatusTone = Literal["neutral", "success", "error", "warning"]  # Classes in style.css.


def build_tag(
    name: str, *children: str | None, css: str | None = None, **attributes: str
) -> Markup:
    """Build an element of class `css`. Escape `children` that are not `Markup`, and omit `None`."""
    if css:
        attributes["class"] = css
    attribute_html = join_html(Markup(' {}="{}"').format(*item) for item in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, attribute_html, join_html(children))


def join_html(parts: Iterable[str | None], separator: str = "") -> Markup:
    """Join the non-empty `parts`, escaping those that are not `Markup`."""
    return Markup(separator).join(part for part in parts if part)


def render_html(*parts: str | None) -> None:
    st.html(str(build_tag("div", *parts, css="cw")))


def format_inline_code(text: str) -> Markup:
    """Escape `text`, and convert its backtick spans to `<code>` if the backticks are balanced."""
    segments = text.split("`")
    if len(segments) % 2 == 0:
        return join_html([text])
    return join_html(
        build_tag("code", segment) if index % 2 else segment
        for index, segment in enumerate(segments)
    )


def build_badge(text: str, tone: StatusTone = "neutral") -> Markup:
    return build_tag("span", text, css=f"badge {tone}")


def build_caption(*parts: str | None) -> Markup:
    return build_tag("p", join_html(parts, " "), css="caption")


def build_inline_caption(text: str) -> Markup:
    return build_tag("span", text, css="caption")


def build_banner(*parts: str | None, tone: StatusTone = "neutral") -> Markup:
    return build_tag("div", join_html(parts, " "), css=f"banner {tone}", role="status")


def build_fix_paragraph(fix: str | None) -> Markup | None:
    if not fix:
        return None
    return build_tag("p", build_tag("b", "Fix "), format_inline_code(fix), css="fix")


def build_cost_label(amount: str, unit: str) -> Markup:
    return build_tag("div", build_tag("b", amount), " ", build_inline_caption(unit), css="cost")


def build_tile(name: str, value: str, caption: str, *, tooltip: str = "") -> Markup:
    return build_tag(
        "div",
        build_tag("div", name, css="name"),
        build_tag("div", value, css="value secondary" if value == UNKNOWN_VALUE_TEXT else "value"),
        build_caption(caption),
        css="tile",
        title=tooltip,
    )


def build_tile_row(*tiles: Markup) -> Markup:
    return build_tag("div", *tiles, css="tiles")


def build_heading(tag_name: str, title: str, caption: str | None) -> Markup:
    caption_html = build_caption(caption) if caption else None
    return build_tag("div", build_tag(tag_name, title), caption_html, css="heading")


@contextmanager
def render_card(key: str, title: str | None = None, caption: str | None = None) -> Iterator[None]:
    with st.container(key=f"card-{key}", gap="xsmall"):
        if title:
            render_html(build_heading("h2", title, caption))
        yield
