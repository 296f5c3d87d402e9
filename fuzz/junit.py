"""Results as JUnit XML, which CI systems show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from relay_gym.core.ownership import begins_with, claim_file
from relay_gym.core.storage import PathLike, write_file

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

Status = Literal["passed", "skipped", "failure", "error"]


class Test(NamedTuple):
    name: str
    status: Status
    summary: str = ""
    details: str = ""
    seconds: float = 0.0


def claim_junit(path: PathLike) -> None:
    """Refuse, before any work, a file that `write_junit` did not write."""
    claim_file(path, begins_with(rb'<\?xml[^>]*>\s*<testsuites name="relay-gym"'))


def write_junit(path: PathLike, suite: str, tests: Sequence[Test]) -> None:
    statuses = Counter(test.status for test in tests)
    counts = {
        "tests": str(len(tests)),
        "failures": str(statuses["failure"]),
        "errors": str(statuses["error"]),
        "time": f"{sum(test.seconds for test in tests):.3f}",
    }
    root = ElementTree.Element("testsuites", {"name": "relay-gym", **counts})
    skipped = str(statuses["skipped"])
    parent = ElementTree.SubElement(root, "testsuite", {"name": suite, **counts}, skipped=skipped)
    for name, status, summary, details, seconds in tests:
        fields = {"classname": suite, "name": name, "time": f"{seconds:.3f}"}
        case = ElementTree.SubElement(parent, "testcase", fields)
        if status == "passed":
            ElementTree.SubElement(case, "system-out").text = details
        else:
            ElementTree.SubElement(case, status, message=summary).text = details
    ElementTree.indent(root)
    text = _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
    write_file(path, f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n')
