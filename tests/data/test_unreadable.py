import pytest

from tau_probe import TauProbeError, TauProbeWarning
from tau_probe.data.unreadable import Unreadable


def test_all_are_counted_though_only_some_are_named():
    unreadable = Unreadable()
    for start in (0, 1000):
        paths = [f"{number}.jpg" for number in range(start, start + 1000)]
        unreadable.leave_out(paths, ["", "empty"] * 500)
    assert (unreadable.count, len(unreadable.first)) == (1000, 200)
    with pytest.warns(TauProbeWarning, match=r"^1,000 .*: 1.jpg \(empty\), 3.jpg.* and 997 more"):
        unreadable.warn()


def test_a_strict_run_stops_at_the_first():
    unreadable = Unreadable(strict=True)
    unreadable.leave_out(["a.jpg"], [""])
    with pytest.raises(TauProbeError, match=r"Cannot use c\.jpg: empty"):
        unreadable.leave_out(["b.jpg", "c.jpg", "d.jpg"], ["", "empty", "truncated"])
