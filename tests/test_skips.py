"""CI's rule that a test may not skip."""

import pytest

TESTS = """
import pytest

def test_that_runs():
    pass

def test_that_lacks_a_program():
    pytest.skip("needs minio")

@pytest.mark.skipif(True, reason="needs root")
def test_that_is_marked():
    pass

@pytest.mark.skipif(True, reason="needs ../shared/data/adult")
def test_that_lacks_data():
    pass
"""


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [
        ([], {"passed": 1, "skipped": 4}),
        (["--fail-skips"], {"passed": 1, "skipped": 1, "failed": 1, "errors": 2}),
    ],
)
def test_only_shared_data_may_be_missing(pytester, flags, outcomes):
    pytester.makepyfile(test_some=TESTS, test_whole="import pytest; pytest.importorskip('absent')")
    flags = ["-p", "tests.support.skips", "--continue-on-collection-errors", *flags]
    pytester.runpytest(*flags).assert_outcomes(**outcomes)
