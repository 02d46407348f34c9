from contextlib import contextmanager, suppress

import hwsafe


@contextmanager
def finds(*kinds):
    """The block must give exactly these findings, in this order."""
    with hwsafe.sanitize(collect=True) as report, suppress(hwsafe.SanitizerError):
        yield report
    assert [finding.kind for finding in report.findings] == list(kinds), str(report)
