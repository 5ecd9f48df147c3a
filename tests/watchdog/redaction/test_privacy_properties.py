"""Secrets and names never survive, and their removal harms nothing else."""

import ipaddress
import string
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stallwatch.probes.host import Host
from stallwatch.watchdog.collect.anonymize import anonymize
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.redaction.redact import redact_for
from support.evidence import from_log, log_cases, silent
from support.properties import SECRET, check_evidence, check_redaction

SPELLINGS = [
    *("--api-key {}", "--hf-token={}", "['--api-key', '{}']", "api_key=['other-key-1', '{}']", '{{"password": "{}"}}'),
    *(r"{{\"apiKey\": \"{}\"}}", "HF_TOKEN={}", "Authorization: Bearer {}", "https://me:{}@proxy:3128"),
]
SECRETS = st.text(string.ascii_letters + string.digits + "-_.~+", min_size=7, max_size=60).map("7{}".format)
PARTS = [
    *("--api-key", "token", "password", "Bearer", "://", "[redacted]", "hf_", "sk-", "eyJ", "abcdefg12", "a" * 20),
    *" =:@/\\'\"[],.-\n",
]
TEXTS = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=20).map("".join)
NAMES = st.from_regex(r"\Aq[a-z0-9]{2,6}([-._][a-z]{1,4}){0,2}z\Z")


@settings(max_examples=60)
@given(st.sampled_from(SPELLINGS), SECRETS, st.text(), st.text())
def test_a_secret_in_any_spelling_goes_from_everywhere(setting, secret, before, after):
    evidence = silent("serving", logs={"a": [setting.format(secret)], secret: [before + secret + after]})
    assert secret not in repr(redact_for(evidence))


@settings(max_examples=40)
@given(st.text(min_size=8).filter(lambda secret: not set(secret) & set("[]") and secret != "redacted"), TEXTS)
def test_the_value_of_a_secret_variable_goes_whatever_it_holds(secret, text):
    assert secret not in redact_for(f"{text} {secret}", {"MY_PASSWORD": secret})


@settings(max_examples=100)
@given(TEXTS)
@example("--api-key ://me:p@h-key ://someone:p@h")  # a secret of which one pattern had removed a part
@example("://me:a@token=[b ://me:c@d")  # a removal that joined two halves of a URL
def test_redacting_twice_is_redacting_once(text):
    check_redaction(text)


def test_a_flood_of_secrets_does_not_displace_those_of_the_environment():
    flood = [f"token={number:040}" for number in range(500)]
    assert redact_for([SECRET, *flood], {"HF_TOKEN": SECRET})[0] == "[redacted]"


def test_a_quote_within_a_secret_does_not_end_it():
    assert redact_for(r'{"password": "ab\"cd", "port": 1}') == '{"password": [redacted], "port": 1}'


@settings(max_examples=40)
@given(NAMES, NAMES, st.ip_addresses(network="10.0.0.0/8") | st.ip_addresses(network="fd00::/8"), st.data())
def test_names_and_addresses_go_and_the_diagnosis_stays(host, user, address, data):
    shows, _ = log_cases()[data.draw(st.sampled_from(sorted(log_cases())))]
    address = ipaddress.ip_address(int(address) | 1)
    evidence = from_log(f"{host}:7:7 [0] NCCL INFO /home/{user}/a on {address} (for {user} at {host}.)\n{shows}")
    hidden = anonymize(evidence)
    assert [each for each in (host, user, f" {address} ") if each in repr(hidden)] == []
    before, after = diagnose(evidence), check_evidence(hidden)
    assert (after.verdict, [f.cause for f in after.findings]) == (before.verdict, [f.cause for f in before.findings])


@pytest.mark.parametrize("name", ["pid", "silent"])
def test_a_host_may_be_named_like_a_word_of_the_format(name):
    evidence = replace(silent("serving", host=Host(name)), source="pid")
    assert check_evidence(anonymize(evidence)).verdict == diagnose(evidence).verdict
