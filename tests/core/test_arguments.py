"""Messages name Python arguments to a Python caller, and flags on the command line."""

import ast
import re
from pathlib import Path

import pytest
from samples import clusters

import tau_probe
from tau_probe import Probe, TauProbeError, score_pool

A_WHOLE_COMMAND = re.compile(r"`tau-probe [^`]*`")
A_FLAG = re.compile(r"(?<![\w-])--[a-z]")


def test_one_message_suits_each_caller(cli):
    Probe.fit_features(clusters(20, seed=0).features).save("probe")
    with pytest.raises(TauProbeError, match="`probabilities` needs a probe with classes"):
        score_pool(Probe.load("probe"), "pool", "scores.csv", probabilities=True)
    assert "--probabilities needs a probe" in cli("score pool --probabilities", code=1).err


def texts_in(source):
    """Each string, with an f-string's pieces joined, and without `argument`'s own `flag=`."""
    tree = ast.parse(source)
    skipped = set()
    for node in ast.walk(tree):
        if (isinstance(node, ast.keyword) and node.arg == "flag") or isinstance(node, ast.Expr):
            skipped.add(node.value)
        elif isinstance(node, ast.JoinedStr):
            skipped.update(node.values)
            yield "".join(part.value for part in node.values if isinstance(part, ast.Constant))
        elif isinstance(node, ast.Constant) and node not in skipped:
            yield str(node.value)


def test_the_library_names_no_flag_outside_a_whole_command():
    found = [
        (path.name, text)
        for path in Path(tau_probe.__file__).parent.rglob("*.py")
        for text in texts_in(path.read_text(encoding="utf-8"))
        if A_FLAG.search(A_WHOLE_COMMAND.sub("", text))
    ]
    assert found == []
