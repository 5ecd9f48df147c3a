"""The ways in which a log is saved again on its way to us. Each takes its text, and gives the file."""

import gzip
import json


def _each_line(change):
    return lambda text: "".join(f"{change(line, n)}\n" for n, line in enumerate(text.split("\n"), 1)).encode()


def _prefixed(prefix):
    return _each_line(lambda line, number: prefix.format(number) + line)


def _ended(ending):
    return lambda text: text.replace("\n", ending).encode()


def _encoded(encoding):
    return lambda text: text.encode(encoding, "replace")


def _as_docker_stores_it(line, _):
    record = json.dumps({"log": f"{line}\n", "stream": "stderr", "time": "2026-01-03T00:00:10.123456789Z"})
    return record.replace("<", r"\u003c").replace(">", r"\u003e").replace("&", r"\u0026")


FORMS = {
    "crlf": _ended("\r\n"),
    "cr": _ended("\r"),
    "crlf, twice converted": _ended("\r\r\n"),
    "crlf, as a pager shows it": _ended("^M\n"),
    "blank lines between": _ended("\n\n"),
    "padded by a terminal": _each_line(lambda line, _: line.ljust(200)),
    **{name: _encoded(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "no-break spaces": lambda text: text.replace(" ", "\N{NBSP}").encode(),
    "colours": _each_line(lambda line, _: f"\x1b[1;36m{line}\x1b[0m"),
    "indented": _prefixed("    "),
    "quoted": _prefixed("> "),
    "cat -n": _prefixed("{:6}\t"),
    "grep -n": _prefixed("{}:"),
    "compose": _prefixed("llm-1  | "),
    "compose with times": _prefixed("llm-1  | 2026-01-03T00:00:10.123456789Z "),
    "kubectl": _prefixed("[pod/big-0/server] "),
    "containerd": _prefixed("2026-01-03T00:00:10.123456789+01:00 stderr F "),
    "srun": _prefixed(" 0: "),
    "journald": _prefixed("Jan 03 00:00:10 gpu1 python[9]: "),
    "journald, precise": _prefixed("Jan 03 00:00:10.123456 gpu1 python[9]: "),
    "journald, iso": _prefixed("2026-01-03T00:00:10+0100 gpu1 python[9]: "),
    "ts": _prefixed("Jan 03 00:00:10 "),
    "jenkins": _prefixed("[2026-01-03T00:00:10.123Z] "),
    "time of day": _prefixed("[00:00:10] "),
    "docker's json": _each_line(_as_docker_stores_it),
    "journald's json": _each_line(lambda line, _: json.dumps({"_PID": "9", "MESSAGE": line}, separators=(",", " : "))),
}
