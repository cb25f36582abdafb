"""Keeping the end of an output that may be of any length, and hold any bytes."""


class Tail:
    def __init__(self, limit: int) -> None:
        #: How many bytes have been added.
        self.seen = 0
        self._limit = limit
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self.seen += len(data)
        self._kept += data
        del self._kept[: -self._limit]

    def take(self) -> str:
        """The text so far. A byte that is not UTF-8 reads like \\xff."""
        if not self.seen:
            return ""
        escaped = self._kept.decode(errors="backslashreplace").encode()
        text = escaped[-self._limit :].decode(errors="ignore")
        if self.seen > self._limit or len(escaped) > self._limit:
            text = f"[hpcdispatch: only the end of {self.seen:,} bytes is kept]\n{text}"
        self.seen, self._kept = 0, bytearray()
        return text
