"""A pytest plugin. With `--forbid-skips`, whatever is skipped fails, unless it is for want of a GPU.

A test that is marked `gpu` is skipped without one.
"""

import pytest

NO_GPU = "needs a CUDA GPU"


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail on any skip but a GPU's")


def pytest_configure(config):
    config.addinivalue_line("markers", f"gpu: {NO_GPU}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(NO_GPU)


def _judged(report, config):
    if report.skipped and config.getoption("forbid_skips"):
        excuse = vars(report).pop("wasxfail", None)  # an expected failure is a skip by another name
        reason = report.longrepr[2].removeprefix("Skipped: ") if excuse is None else f"xfail {excuse}"
        if reason != NO_GPU:
            report.outcome, report.longrepr = "failed", f"a forbidden skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)
