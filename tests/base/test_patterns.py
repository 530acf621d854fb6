"""Possessive repeats mean the same on every Python that is allowed."""

import re
from pathlib import Path

import pytest

import trainer
from trainer.base.patterns import possessive


@pytest.mark.parametrize(("text", "taken"), [("aca", "ac"), ("abcab", "abc"), ("ab", "")])
def test_a_repeat_ends_after_its_last_whole_match(text, taken):
    assert re.match(possessive("ab?c"), text)[0] == taken


def test_a_repeat_gives_nothing_back():
    assert re.match(possessive("ab", "+") + "ab", "abab") is None


def test_no_other_module_repeats_a_group_possessively():
    modules = Path(trainer.__file__).parent.rglob("*.py")
    assert [path.name for path in modules if re.search(r"\)[*+?]\+", path.read_text())] == []
