import pytest

from tests.support.chaos import Chaos


@pytest.mark.timeout(300)
def test_a_minute_of_faults_loses_no_request_and_leaks_nothing(tmp_path):
    report = Chaos(tmp_path, seed=1).run(seconds=60)
    print(report)
    assert not report.violations
    assert report.outcomes["whole"] > 0.8 * report.outcomes.total()
