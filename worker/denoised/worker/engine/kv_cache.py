"""Pools of KV pages, with reference counts and a prefix cache. The model holds the tensors."""

from collections import Counter, OrderedDict

from denoised.worker.kernels.batch import KEY_BLOCK, PAGE
from denoised.worker.sampling.step import Span


class PagePool:
    """Pages 1 to `size`. Page 0 is never allocated, since a batch's padding rows write there."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._next_unused = 1
        self._free: list[int] = []
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._page_of_hash: dict[bytes, int] = {}
        self._hash_of_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._ref_counts)

    def allocate(self) -> int:
        """Take a page, evicting a cached one only if no other is left."""
        if self._free:
            page = self._free.pop()
        elif self._next_unused <= self.size:
            page, self._next_unused = self._next_unused, self._next_unused + 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of_hash[self._hash_of_page.pop(page)]
        self._ref_counts[page] = 1
        return page

    def free(self, pages: list[int]) -> None:
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._hash_of_page:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self._page_of_hash

    def reuse(self, block_hash: bytes) -> int:
        """Take a reference to the cached page with this hash."""
        page = self._page_of_hash[block_hash]
        self._ref_counts[page] += 1
        self._evictable.pop(page, None)
        return page

    def cache(self, page: int, block_hash: bytes) -> None:
        """Add a page to the prefix cache. Its contents must not change again."""
        if block_hash not in self._page_of_hash:
            self._page_of_hash[block_hash], self._hash_of_page[page] = page, block_hash

    def uncache(self, pages: list[int]) -> None:
        """Remove pages that are in use from the prefix cache, so that no other job gets them."""
        for page in self._hash_of_page.keys() & pages:
            del self._page_of_hash[self._hash_of_page.pop(page)]

    def check_idle(self) -> None:
        """With no sequence left, every page must be back in the pool."""
        assert not self._ref_counts, f"pages leaked: {sorted(self._ref_counts)}"
        assert len({*self._free, *self._evictable}) == self._next_unused - 1, "pages were lost"


class WindowPool(PagePool):
    """The pages of sliding layers. A sequence holds only those that its next pass can read.

    Its table has an entry for each page from position 0, which is 0 once the page has been freed.
    """

    def __init__(self, size: int, window: int) -> None:
        super().__init__(size)
        self._window = window

    @staticmethod
    def most_pages(window: int, rows: int) -> int:
        """The most pages that a sequence holds for a pass of this many rows."""
        return -(-(window + KEY_BLOCK + rows) // PAGE)

    def first_page(self, position: int) -> int:
        """The index of the first page that a kernel reads for rows from this position on."""
        return max(0, position - self._window + 1) // KEY_BLOCK * KEY_BLOCK // PAGE

    def slide(self, table: list[int], spans: list[Span]) -> int:
        """Free the pages that a pass over `spans` has left behind, and count those it lacks."""
        first, freed = self.first_page(spans[0].start), table.count(0)
        if first < freed:  # without a cache, each step starts again from position 0
            self.clear(table)
        else:
            self.free(table[freed:first])
            table[freed:first] = [0] * (first - freed)
        stop = spans[-1].stop
        if first and spans[0].canvas:
            # Keep the room that the block's end will need, or it would preempt a younger job.
            stop += len(spans[0].tokens)
            stop = min(stop, (first + self.size) * PAGE)
        return -(-stop // PAGE) - len(table)

    def clear(self, table: list[int]) -> None:
        self.free([page for page in table if page])
        table.clear()

    def can_resume(self, hashes: list[bytes], count: int) -> bool:
        """Whether the window that follows the first `count` of these pages is cached."""
        return all(map(self.has, hashes[self.first_page(count * PAGE) : count]))

    def reuse_window(self, hashes: list[bytes]) -> list[int]:
        """The table of a sequence that resumes after these pages."""
        first = self.first_page(len(hashes) * PAGE)
        return [0] * first + [self.reuse(block_hash) for block_hash in hashes[first:]]

    def forget(self, hashes: list[bytes]) -> None:
        """Remove these hashes from the prefix cache, whether or not their pages are in use."""
        pages = [self.reuse(block_hash) for block_hash in hashes if self.has(block_hash)]
        self.uncache(pages)
        self.free(pages)
