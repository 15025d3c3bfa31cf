"""Sets of times."""

import bisect


class Spans:
    """Spans of time, in which those that touch or are less than `respite` apart count as one."""

    def __init__(self, spans, respite=0, shortest=0):
        merged = []
        for began, ended in sorted(spans):
            if merged and began - merged[-1][1] <= respite:
                merged[-1][1] = max(merged[-1][1], ended)
            else:
                merged.append([began, ended])
        self._spans = [(began, ended) for began, ended in merged if ended - began >= shortest]

    def __iter__(self):
        return iter(self._spans)

    def touch(self, since, until):
        first = bisect.bisect_left(self._spans, since, key=lambda span: span[1])
        return first < len(self._spans) and self._spans[first][0] <= until

    def touching(self, since, until):
        return [(began, ended) for began, ended in self._spans if began <= until and since <= ended]

    def gaps(self, since, until):
        """Yield the parts of that time which no span covers."""
        for index in range(
            bisect.bisect_left(self._spans, since, key=lambda span: span[1]), len(self._spans)
        ):
            began, ended = self._spans[index]
            if began >= until:
                break
            if began > since:
                yield since, began
            since = ended
        if since < until:
            yield since, until
