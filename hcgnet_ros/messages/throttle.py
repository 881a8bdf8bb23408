"""Rate limiting for log messages that recur on every frame."""

import re


class LogThrottle:
    """Passes each message at most once in `period_s`. Messages that differ only in their values count as one."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._logged_at_s: dict[str, float] = {}

    def should_log(self, message: str, now_s: float) -> bool:
        """Return whether `message` is due, and if so record it as logged."""
        key = re.sub(r"'.*'|[^a-z/]", "", message)  # Without numbers and quoted text.
        self._logged_at_s = {key: at_s for key, at_s in self._logged_at_s.items() if now_s - at_s < self._period_s}
        if key in self._logged_at_s:
            return False
        self._logged_at_s[key] = now_s
        return True
