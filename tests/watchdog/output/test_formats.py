"""What others rely on: the report's published schema, and the bundles that they have stored."""

import dataclasses
import json
import typing
import zipfile
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.diagnosis.trial_results import conclude
from stallwatch.watchdog.model.progress import STAGES
from stallwatch.watchdog.model.report import SCHEMA, Report
from stallwatch.watchdog.output.bundle import read_bundle
from support.evidence import FIXTURES, from_log, log_cases, process, silent
from support.jobs import gist

PUBLISHED = json.loads((Path(__file__).parents[3] / "docs" / "report.schema.json").read_text())
VALIDATOR = Draft202012Validator(PUBLISHED)
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# Never rewrite these: they stand for the bundles that users have stored.
STORED = {
    "format-1.zip": ("stalled", "process-stopped", [1]),
    "format-1-check.zip": ("crashed", "ifname-invalid", [0]),
    "format-1-hosts.zip": ("stalled", "rank-stuck-elsewhere", [1]),
}


def stored(name, member):
    return json.loads(zipfile.ZipFile(FIXTURES / name).read(member))


def schema_of(hint, records):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        records.append(hint)
        return {"$ref": f"#/$defs/{hint.__name__}"}
    if arguments and origin is not list and dataclasses.is_dataclass(arguments[0]):
        return {"anyOf": [schema_of(each, records) for each in arguments]}
    if origin is list:
        return {"type": "array", "items": schema_of(arguments[0], records)}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema_of(arguments[1], records)}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    return {"type": [JSON_TYPES[each] for each in arguments] if arguments else JSON_TYPES[hint]}


def test_the_schema_describes_the_report_field_for_field():
    Draft202012Validator.check_schema(PUBLISHED)
    records = [Report]
    for record in records:
        published = PUBLISHED if record is Report else PUBLISHED["$defs"][record.__name__]
        expected = {name: schema_of(hint, records) for name, hint in typing.get_type_hints(record).items()}
        expected |= {"schema": {"const": SCHEMA}} if record is Report else {}
        assert all(each["description"] for each in (published, *published["properties"].values()))
        assert expected == {
            name: {key: value for key, value in each.items() if key not in ("description", "examples")}
            for name, each in published["properties"].items()
        }
        assert set(published["required"]) <= set(expected) and "additionalProperties" not in published
    assert set(PUBLISHED["$defs"]) == {record.__name__ for record in records[1:]}
    assert PUBLISHED["properties"]["stage"]["examples"] == list(STAGES)


def test_the_report_of_every_cause_is_valid():
    for shows, _ in log_cases().values():
        VALIDATOR.validate(json.loads(conclude(from_log(shows)).to_json()))


@pytest.mark.parametrize(
    ("change", "is_valid"),
    [({"added_later": 1}, True), ({"verdict": "fine"}, False), ({"schema": 2}, False), ({"culprits": [{}]}, False)],
)
def test_the_schema_allows_new_fields_but_no_new_meanings(change, is_valid):
    assert VALIDATOR.is_valid(stored("format-1.zip", "report.json") | change) == is_valid


def as_far_as(stored, today):
    """Today's record without the fields that were added since."""
    if isinstance(stored, dict) and isinstance(today, dict):
        return {name: as_far_as(stored[name], value) for name, value in today.items() if name in stored}
    if isinstance(stored, list) and isinstance(today, list):
        return [as_far_as(*pair) for pair in zip(stored, today, strict=True)]
    return today


@pytest.mark.parametrize("name", STORED)
def test_a_stored_bundle_opens_whole(name):
    """Reading passes over unknown fields, so one that was renamed would be lost without a sound."""
    evidence = stored(name, "evidence.json")
    assert evidence["format"] == 1
    assert as_far_as(evidence, dataclasses.asdict(read_bundle(FIXTURES / name))) == evidence


@pytest.mark.parametrize("name", STORED)
def test_a_stored_bundle_keeps_its_verdict_and_both_reports_are_valid(name):
    before, today = stored(name, "report.json"), json.loads(conclude(read_bundle(FIXTURES / name)).to_json())
    assert gist(today) == gist(before) == STORED[name]
    for report in (before, today):
        VALIDATOR.validate(report)
    for field in ("checks", "attempts", "differences"):
        assert as_far_as(before.get(field, []), today[field]) == before.get(field, [])


def test_the_stored_bundles_use_the_fields_of_checks_and_of_several_hosts():
    used = {field for name in STORED for field, value in stored(name, "evidence.json").items() if value}
    assert used >= {"checks", "attempts", "findings", "sites"}


def test_the_first_releases_engine_frames_still_show_their_wait():
    waiting = process(0, ["connect /site-packages/stallwatch/engine/ranks/group.py"], cpu=100)
    report = diagnose(silent("comm_init", waiting, process(1)))
    assert (report.verdict, [each.rank for each in report.culprits]) == ("stalled", [1])
