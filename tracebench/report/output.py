"""Write reports, summaries and other command output to files."""

import re
from hashlib import sha256
from pathlib import Path

from tracebench.compare.result import Report
from tracebench.errors import TracebenchError
from tracebench.log.atomic import replace_atomically, write_atomically
from tracebench.log.store import Store, get_reports_directory, list_store_paths
from tracebench.report.formats import render_json, render_report
from tracebench.report.summary import summarize_report

_MAX_NAME_LENGTH = 80


def get_report_directory(store: Store, batch: str) -> Path:
    """Return the directory for the reports of `batch`, next to `store`.

    A batch name that is not a safe file name is sanitized, and gets a hash suffix to stay unique.
    """
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", batch).lstrip(".-")[:_MAX_NAME_LENGTH]
    if name != batch or not name:
        name = f"{name or 'batch'}-{sha256(batch.encode(errors='surrogatepass')).hexdigest()[:12]}"
    return get_reports_directory(store.path) / name


def write_reports(store: Store, report: Report) -> Path:
    """Write `report` to `report.md` and `report.json` in its report directory, and return the path of `report.md`."""
    directory = get_report_directory(store, "+".join(report.batches))
    if directory.is_symlink() or directory.parent.is_symlink():
        raise TracebenchError(f"{directory}: cannot write reports through a symbolic link.")
    directory.mkdir(parents=True, exist_ok=True)
    for format_name in ("md", "json"):
        with replace_atomically(directory / f"report.{format_name}") as temporary_path:
            temporary_path.write_text(render_report(report, format_name), encoding="utf-8")
    return directory / "report.md"


def write_summary(store: Store, report: Report, path: Path, report_path: Path) -> None:
    """Write the JSON summary of `report`, which references `report_path`, to `path`."""
    write_output(store, path, render_json(summarize_report(report, str(report_path.absolute()))))


def write_output(store: Store, path: Path, text: str) -> None:
    """Write `text` to `path`, creating its parent directories. Raise TracebenchError if it is a file of `store`."""
    if path.exists() and any(file.exists() and path.samefile(file) for file in list_store_paths(store.path)):
        raise TracebenchError(f"{path}: this is the store. Choose another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())
