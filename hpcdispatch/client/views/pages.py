"""HTML from the templates in html/, in which all text stays text."""

from __future__ import annotations

import functools
from typing import Any

import jinja2

from hpcdispatch.units import count_of, format_duration, format_rate


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hpcdispatch.client.views", "html"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=format_duration, rate=format_rate, count_of=count_of)
    return environment


def render_page(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)
