"""Render Jinja templates to HTML files, with autoescaping for user-supplied names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from edgeadapt_runtime.utils.text import escape_control_characters


def render_page(package: str, template_name: str, context: Mapping[str, Any], path: Path) -> None:
    """Render a template to a UTF-8 file.

    Templates can use three filters: `percent` formats a fraction, `printable` escapes control
    characters, and `url_path` percent-encodes a file name.

    Args:
        package: The package whose `templates` directory contains the template.
        template_name: File name of the template.
        context: The template's variables. Using an undefined one is an error.
        path: The output file.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.0%}".format
    environment.filters["printable"] = escape_control_characters
    environment.filters["url_path"] = lambda name: quote(os.fsencode(name))
    html = environment.get_template(template_name).render(context)
    # A file name that is not valid UTF-8 must not make a command fail at its last step.
    path.write_text(html, encoding="utf-8", errors="backslashreplace")
