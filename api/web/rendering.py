"""Templates, and the ways in which they write addresses and quantities. All that they print is escaped."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
import yaml
from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse

from shoal.access_wire import Role
from shoal.api.formats import format_among, format_number, short_id, shortened, time_left_s
from shoal.api.web.assets import PLOTLY_PATH
from shoal.api.web.figures import rank_colour
from shoal.comparison import excerpts
from shoal.text import format_bytes, format_duration, time_shares

ROOT = "/ui"

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e3` and `tRue`, which is text to PyYAML but not to the reader of specs."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+\N{MINUS SIGN}]?[0-9.][0-9._eEo+-]*$"), None
)
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:bool", re.compile(r"(true|false|null|[-+]?\.(inf|nan))$", re.IGNORECASE), None
)
# Unusual spaces and line breaks read back as they were only within double quotes.
_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, None if text.isprintable() else '"'
    ),
)


def render(request: Request, template: str, *, status: int = 200, **values: Any) -> HTMLResponse:
    def here(**changes: Any) -> str:
        """This page's address with some parameters changed."""
        return url(request.url.path.removeprefix(ROOT), **{**request.query_params, **changes})

    viewer, theme = getattr(request.state, "caller", None), request.cookies.get("shoal_theme", "")
    page = _templates.get_template(template).render(here=here, viewer=viewer, theme=theme, **values)
    return HTMLResponse(page, status, {"Cache-Control": "no-store"})


def redirect(path: str) -> RedirectResponse:
    return RedirectResponse(ROOT + path, 303)


def url(path: str, /, **parameters: Any) -> str:
    """A page's address. Empty parameters are left out, and a list is repeated."""
    query = urlencode({name: value for name, value in parameters.items() if value}, doseq=True)
    return f"{ROOT}{path}?{query}" if query else f"{ROOT}{path}"


def as_yaml(value: Any) -> str:
    """Text that reads back as the same value, or none for an empty one."""
    return (
        yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf) if value else ""
    )


def format_setting(value: Any) -> str:
    """A value of a search's space."""
    if isinstance(value, float):
        return format_number(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_metric(name: str, metrics: Mapping[str, float], beside: Iterable[Mapping[str, float]]) -> str:
    """One of the `metrics`, with the digits that tell it from the same metric in those `beside` them."""
    return format_among(other[name] for other in beside if name in other)(metrics[name])


def format_relative(moment: datetime) -> str:
    """For example `3m ago` or `in 2h 05m`."""
    ahead_s = (moment - datetime.now(UTC)).total_seconds()
    return f"in {format_duration(ahead_s)}" if ahead_s > 0 else f"{format_duration(-ahead_s).split()[0]} ago"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    "ADMIN": Role.ADMIN,
    "MEMBER": Role.MEMBER,
    "url": url,
    "zip": zip,
    "plotly_path": PLOTLY_PATH,
    "now": lambda: datetime.now(UTC),
}
_templates.filters |= {
    "bytes": format_bytes,
    "commas": "{:,}".format,
    "duration": format_duration,
    "excerpts": excerpts,
    "metric": format_metric,
    "not_finite": lambda metrics: [name for name, value in metrics.items() if not math.isfinite(value)],
    "number": format_number,
    "plain": lambda text: _TERMINAL_CODE.sub("", text),
    "rank_colour": rank_colour,
    "relative": format_relative,
    "setting": format_setting,
    "short_id": short_id,
    "shortened": shortened,
    "time_left_s": time_left_s,
    "time_shares": time_shares,
    "yaml": as_yaml,
}
