"""Drift in a service's recent traffic, as a whole and in each named stream."""

import threading
import time
from dataclasses import dataclass

from tau_probe.detect.conformal.drift import DriftMonitor
from tau_probe.probe.probe import Probe

FALSE_ALARM = 0.01  # the chance of a false alarm during one window
MAX_STREAMS = 256  # A bound on memory and on the metrics' labels. Further names share one stream.
OTHER_STREAMS = "(other)"
_IDLE_SECONDS = 3600  # A stream that is silent for this long gives up its place.


@dataclass
class _Stream:
    monitor: DriftMonitor
    sampled_at: float = -float("inf")


class TrafficDrift:
    """It belongs to one probe, as p-values from another's calibration are no evidence here."""

    def __init__(self, probe: Probe, window: int, interval: float) -> None:
        self._probe, self._window, self._interval = probe, window, interval
        self._whole = self._new_monitor() if probe.detector.calibration.can_flag else None
        self._streams: dict[str, _Stream] = {}
        self._lock = threading.Lock()

    def _new_monitor(self) -> DriftMonitor:
        return self._probe.monitor(FALSE_ALARM, self._window)

    @property
    def alarm(self) -> bool | None:
        """Of all the traffic. None if the probe has too few calibration images to tell."""
        return None if self._whole is None else self._whole.alarm

    def stream_alarms(self) -> dict[str, bool]:
        with self._lock:
            self._forget_idle_streams(time.monotonic())
            return {name: stream.monitor.alarm for name, stream in self._streams.items()}

    def add(self, p_value: float, is_flagged: bool, stream_name: str | None) -> bool | None:
        """Returns the alarm of the named stream, or with no name that of all the traffic."""
        if self._whole is None:
            return None
        with self._lock:
            if not stream_name:
                return self._whole.update(p_value)
            now = time.monotonic()
            stream = self._stream(stream_name, now)
            if now - stream.sampled_at >= self._interval:
                stream.sampled_at = now
                # A still scene repeats one p-value for hours, and a middling one would add up to
                # an alarm. So only a stream's flagged frames are evidence.
                for monitor in (self._whole, stream.monitor):
                    monitor.update(p_value if is_flagged else 1.0)
            return stream.monitor.alarm

    def _stream(self, name: str, now: float) -> _Stream:
        if name not in self._streams:
            self._forget_idle_streams(now)
            name = name if len(self._streams) < MAX_STREAMS else OTHER_STREAMS
        if name not in self._streams:
            self._streams[name] = _Stream(self._new_monitor())
        return self._streams[name]

    def _forget_idle_streams(self, now: float) -> None:
        oldest = now - self._interval - _IDLE_SECONDS
        self._streams = {k: each for k, each in self._streams.items() if each.sampled_at > oldest}
