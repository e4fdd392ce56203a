"""docs/tutorial.md, followed from top to bottom."""

import re
import shlex

import pytest
from projects import ROOT, command

BLOCK = re.compile(r"(?:ave this as `(?P<file>[\w.]+)`:\s+)?```\w+\n(?P<text>.+?)```", re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_ends_with_the_right_labels(tmp_path):
    folder, printed = tmp_path, []
    for block in BLOCK.finditer((ROOT / "docs/tutorial.md").read_text()):
        if block["file"]:
            (folder / block["file"]).write_text(block["text"])
            continue
        for words in map(shlex.split, block["text"].splitlines()):
            if words[0] == "cd":
                folder /= words[1]
            else:
                done = command(*words, cwd=folder)
                assert done.returncode == 0, done.stdout
                printed.append(done.stdout)
    assert re.search(r"fp16 +4 +passed \*", printed[-3])
    assert re.search(r"%  down\n.*%  across\n", printed[-2])
    assert printed[-1] == "across\ndown\n"
