"""Which slots of the pool are free. A slot holds one token's keys and values, in every layer."""

from bisect import bisect

MOST_SLOTS = 2**30
LEAST_EXTENT = 64  # smaller gaps are filled last, or a long-lived cache would be cut into ever smaller pieces

Extent = tuple[int, int]  # first slot, length


class FreeSlots:
    """Owns the free extents. It hands out low slots first, since the pool holds memory up to the highest in use."""

    def __init__(self) -> None:
        self.used = 0
        self._extents: list[Extent] = [(0, MOST_SLOTS + 1)]

    @property
    def top(self) -> int:
        """One past the highest slot in use."""
        return self._extents[-1][0]

    def count_below(self, end: int, least: int = 1) -> int:
        """In extents of at least `least` slots."""
        return sum(size for start, length in self._extents if (size := min(length, end - start)) >= least)

    def take(self, count: int, end: int) -> list[Extent]:
        """Slots below `end`, in one extent if there is room. There must be enough of them."""
        taken = []
        while count:
            sizes = [min(length, end - start) for start, length in self._extents]
            index = next(i for least in (count, LEAST_EXTENT, 1) for i, size in enumerate(sizes) if size >= least)
            start, length = self._extents[index]
            used = min(count, sizes[index])
            self._extents[index : index + 1] = [(start + used, length - used)] if used < length else []
            taken.append((start, used))
            count, self.used = count - used, self.used + used
        return taken

    def give(self, start: int, length: int) -> None:
        self.used -= length
        low = high = bisect(self._extents, (start, length))
        if self._extents[high][0] == start + length:
            length, high = length + self._extents[high][1], high + 1
        if low and sum(self._extents[low - 1]) == start:
            low -= 1
            start, length = self._extents[low][0], length + self._extents[low][1]
        self._extents[low:high] = [(start, length)]
