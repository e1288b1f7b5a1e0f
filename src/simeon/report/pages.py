"""Fill a template. Everything is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

import jinja2

from simeon.report.formatting import figure, percent
from simeon.storage import write_text

REPORT_FILE = "report.html"


def write_page(folder: Path, template: str, **values: Any) -> Path:
    """Write the template, filled with the values, as the folder's report. Return the report's path."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("simeon.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    environment.globals["figure"] = figure
    place = folder.resolve()
    title = place.parent.name if place.name == "run" else place.name  # a federation's, or a holder's
    page = environment.get_template(template).render(title=title, **values)
    write_text(folder / REPORT_FILE, page)
    return folder / REPORT_FILE
