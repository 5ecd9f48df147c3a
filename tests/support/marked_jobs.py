"""Reads the report on a job whose script marks the lines to be named with `# here`."""

from stallwatch.watchdog.output.bundle import read_bundle
from support.catalogue import assert_needs_no_catalogue
from support.server import causes

QUICKLY = ("--stall-after", "2,import=60,spawn=60")


def wait_report(job, verdict, cause, *words):
    """Return the report once it has the marked lines and the words."""

    def is_right():
        report = job.report()
        shows_all = all(word in report.get("summary", "") for word in (*job.marked, *words))
        return shows_all and (report["verdict"], causes(report)[:1]) == (verdict, [cause]) and report

    report = job.wait_for(is_right)
    job.wait_for(job.bundles)
    assert_needs_no_catalogue(read_bundle(job.report_dir / report["bundle"]))
    return report


def first_fix(report):
    return report["findings"][0]["fixes"][0]["summary"]
