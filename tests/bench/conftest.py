"""``pytest --benchmark-only`` runs test_speed.py alone, and plain ``pytest`` leaves it out."""

import pytest
from tabulate import tabulate


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("benchmark_only", False)
    timed = {item for item in items if "benchmark" in getattr(item, "fixturenames", ())}
    config.hook.pytest_deselected(items=[item for item in items if (item in timed) != wanted])
    items[:] = [item for item in items if (item in timed) == wanted]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    speeds = [
        value
        for report in terminalreporter.getreports("passed")
        for name, value in report.user_properties
        if name == "speed"
    ]
    if speeds:
        terminalreporter.section("tok/s")
        terminalreporter.line(tabulate(speeds, "keys", floatfmt=",.1f"))
