"""HTML from the templates in html/."""

import functools
import time
from typing import Any

from hpcdispatch.units import count_of, format_duration, format_rate


@functools.cache
def _environment() -> Any:
    import jinja2  # It is slow to import, and most commands render nothing.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hpcdispatch.client.views", "html"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=format_duration, rate=format_rate, count_of=count_of, date=format_date
    )
    return environment


def format_date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(at))


def render_page(template: str, **context: Any) -> str:
    return str(_environment().get_template(template).render(context))
