"""The gate's verdicts as JUnit XML, which CI systems show as tests."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from trtforge.core.config.release import Gate
from trtforge.report.cards import card
from trtforge.report.gate import closed_by, fault
from trtforge.report.results import Results

NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(results: Results, budgets: Gate, file: Path) -> None:
    """One test for each model and batch size, which fails just where the gate does."""
    suite = Element("testsuite", name="trtforge gate")
    for (model, batch), rows in results.groups().items():
        case = SubElement(suite, "testcase", classname=model, name=f"batch {batch}")
        if faults := closed_by(rows, budgets):
            SubElement(case, "failure", message="No engine to ship.").text = _text(faults)
        else:
            others = [f"{r.precision}: {why}" for r in rows if (why := fault(r, budgets))]
            SubElement(case, "system-out").text = _text([str(card(results, rows)), *others])
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    ElementTree(root).write(file, "utf-8", xml_declaration=True)


def _text(lines: list[str]) -> str:
    return NOT_IN_XML.sub("\ufffd", "\n".join(lines))
