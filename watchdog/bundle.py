"""A bundle: one incident's report and evidence in a zip, which issue trackers accept."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import asdict

from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.render.html import render_html
from stallwatch.watchdog.render.markdown import render_markdown
from stallwatch.watchdog.report import Report


def pack_bundle(report: Report, evidence: Evidence) -> bytes:
    files = {
        "report.json": report.to_json(),
        "report.md": render_markdown(report, evidence),
        "report.html": render_html(report, evidence),
        "evidence.json": json.dumps(asdict(evidence), indent=1),
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, text in files.items():
            bundle.writestr(name, text.encode(errors="replace"))
    return packed.getvalue()
