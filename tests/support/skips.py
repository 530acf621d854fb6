"""A pytest plugin. With `--fail-skips`, a test that skips fails, so CI cannot lose one unnoticed.

Only a test whose reason names ../shared may still skip, since nothing can install that data.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--fail-skips", action="store_true", help="fail the tests that would skip")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if config.getoption("fail_skips") and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if "../shared" not in reason:
            report.outcome = "failed"
            report.longrepr = f"{reason}. With --fail-skips, that is a failure."
    return report
