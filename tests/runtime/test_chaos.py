import pytest

from tests.support.chaos import Chaos


@pytest.mark.timeout(300)
def test_each_kind_of_fault_loses_no_request_and_leaks_nothing(tmp_path):
    report = Chaos(tmp_path, seed=1).run(until=lambda report: report.faults.total() >= 24)
    print(report)
    assert not report.violations
