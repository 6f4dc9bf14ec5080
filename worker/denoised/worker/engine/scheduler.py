"""Chooses the sequences of the next pass. KV pages go to the oldest, and rows go round robin."""

from itertools import islice, takewhile
from operator import attrgetter

from denoised.worker.engine.guard import Guard
from denoised.worker.engine.kv_cache import PagePool, WindowPool
from denoised.worker.engine.sequence import Sequence
from denoised.worker.kernels.batch import PAGE

_RECOVERY_PASSES = 64  # after this many without running out of memory, the budget grows a quarter


def prefill_chunk(max_rows: int) -> int:
    """It is fixed, so that a job's passes do not depend on the rest of the batch."""
    return max(1, max_rows // 2)


class Scheduler:
    def __init__(
        self, pool: PagePool, max_batch: int, max_rows: int, max_logit_rows: int | None = None
    ) -> None:
        self.pool = pool
        self.window_pool: WindowPool | None = None  # without one, sliding layers use `pool`'s pages
        self.sequences: dict[str, Sequence] = {}  # in order of arrival
        self.max_rows = self.row_budget = max_rows  # the budget shrinks when memory runs out
        self.max_logit_rows = max_logit_rows or max_rows  # those that go through the head
        self.waiting = 0  # sequences left out of the last pass for lack of a slot, pages or rows
        self.guard = Guard()  # the caller removes the sequences that have failed under it
        self._max_batch = max_batch
        self._free_slots = list(reversed(range(max_batch)))
        self._step = 0
        self._passes_since_resize = 0

    @property
    def kv_used(self) -> float:
        """The share of the pages that are in use, in the fuller pool."""
        used = 1 - self.pool.available / self.pool.size
        if window := self.window_pool:
            return max(used, 1 - window.available / window.size)
        return used

    def add(self, seq: Sequence) -> None:
        self.sequences[seq.key] = seq

    def remove(self, seq: Sequence) -> None:
        del self.sequences[seq.key]
        self._free_pages(seq)
        if seq.batch_slot is not None:
            self._free_slots.append(seq.batch_slot)
        if not self.sequences:
            self.row_budget, self.waiting = self.max_rows, 0
            self.pool.check_idle()
            if self.window_pool:
                self.window_pool.check_idle()

    def schedule(self) -> tuple[list[Sequence], int]:
        """The sequences of the next pass, each with `step_input` and pages, and their row count."""
        ready, deferred = self._allocate_pages()
        self._step += 1
        # A pass runs one network. Drafts go first, so that the model's next pass has every job.
        drafts = [seq for seq in ready if seq.waits_for_drafter]
        scheduled: list[Sequence] = []
        rows = logit_rows = 0
        for seq in sorted(drafts or ready, key=attrgetter("last_step")):
            assert seq.step_input is not None
            new_rows = rows + seq.step_input.rows
            new_logit_rows = logit_rows + seq.step_input.logit_rows
            fits = new_rows <= self.row_budget and new_logit_rows <= self.max_logit_rows
            if fits or not scheduled:  # an input that cannot be split runs alone, however long
                scheduled.append(seq)
                rows, logit_rows = new_rows, new_logit_rows
                seq.last_step = self._step
        if not drafts:
            self.waiting = len(self.sequences) - len(scheduled) - deferred
        if scheduled and self.row_budget < self.max_rows:
            self._recover_budget()
        return scheduled, rows

    def shrink(self, rows: int) -> None:
        """Lower the row budget. It recovers, since another process may have taken the memory."""
        self.row_budget, self._passes_since_resize = rows, 0

    def cache_prefix(self, seq: Sequence) -> None:
        """Offer the pages that a pass has filled to later sequences with the same prefix."""
        hashes = seq.block_hashes()
        while seq.hashed_pages < min(len(hashes), seq.strategy.cached // PAGE):
            self.pool.cache(seq.page_tables[0][seq.hashed_pages], hashes[seq.hashed_pages])
            if self.window_pool:
                self.window_pool.cache(seq.window_table[seq.hashed_pages], hashes[seq.hashed_pages])
            seq.hashed_pages += 1

    def discard_cache(self, seq: Sequence) -> None:
        """Free all the pages of a sequence that met NaN, which spreads to earlier positions too."""
        self.pool.uncache(seq.page_tables[0])
        if self.window_pool:
            self.window_pool.forget(seq.block_hashes())
        self._free_pages(seq)

    def _recover_budget(self) -> None:
        self._passes_since_resize = (self._passes_since_resize + 1) % _RECOVERY_PASSES
        if not self._passes_since_resize:
            self.row_budget = min(self.max_rows, self.row_budget * 5 // 4 + 1)

    def _allocate_pages(self) -> tuple[list[Sequence], int]:
        """The sequences that have all the pages for their next pass, and how many are deferred.

        A deferred sequence waits for its grammar or for a shared prefix, and not for room.
        """
        running = list(islice(self.sequences.values(), self._max_batch))
        ready: list[Sequence] = []
        upcoming: set[bytes] = set()  # hashes of the pages that the ready ones will compute
        deferred, out_of_pages = 0, False
        for index, seq in enumerate(running):
            if seq.batch_slot is None:
                # Behind those that missed a pass, or a stream of new jobs would starve them.
                seq.batch_slot, seq.last_step = self._free_slots.pop(), self._step - 1
            if seq.waits_for_grammar or seq in self.guard.failed:
                deferred += 1
                continue
            starting = not seq.page_tables[0]
            if starting and out_of_pages:
                continue  # or small jobs would starve a large one
            with self.guard(seq):
                if starting and self._reuse_prefix(seq) in upcoming:
                    deferred += 1  # an older sequence is about to compute its next page
                    self._free_pages(seq)
                elif self._allocate(seq, running[index + 1 :]):
                    upcoming.update(seq.block_hashes()[seq.hashed_pages :])
                    if seq.cached_tokens is None:
                        seq.cached_tokens = min(seq.strategy.cached, seq.strategy.origin)
                    ready.append(seq)
                else:
                    out_of_pages = True
                    if starting:
                        self._free_pages(seq)
        return ready, deferred

    def _reuse_prefix(self, seq: Sequence) -> bytes | None:
        """Take the prefix's cached pages, and return the hash of the first page that is missing."""
        # A prompt that is being scored needs a row for every position.
        hashes = [] if seq.scorer else seq.block_hashes()
        count = len(list(takewhile(self.pool.has, hashes)))
        while count * PAGE % seq.strategy.decoding.routing_window:  # a pass starts at its edge
            count -= 1
        window = self.window_pool
        while count and (
            seq.strategy.image_across(count * PAGE)
            or (window and not window.can_resume(hashes, count))
        ):
            count -= 1
        if window:
            seq.window_table = window.reuse_window(hashes[:count])
        seq.page_tables[0] += map(self.pool.reuse, hashes[:count])
        seq.reused_pages, seq.hashed_pages = count > 0, count
        seq.strategy.cached += count * PAGE
        return hashes[count] if count < len(hashes) else None

    def _allocate(self, seq: Sequence, younger: list[Sequence]) -> bool:
        """Give a sequence the pages for its next pass, preempting the youngest if need be."""
        if seq.step_input is None:
            seq.step_input = seq.next_step_input(prefill_chunk(self.max_rows), self.max_logit_rows)
        missing = -(-seq.step_input.reach // PAGE) - len(seq.page_tables[0])
        window = self.window_pool
        missing_window = window.slide(seq.window_table, seq.step_input.spans) if window else 0
        if missing <= 0 and missing_window <= 0:
            return True
        while missing * len(seq.page_tables) > self.pool.available or (
            window and missing_window > window.available
        ):
            if not younger:
                return False
            with self.guard(victim := younger.pop()):
                if victim.strategy.can_recompute():
                    self._free_pages(victim)
        for table in seq.page_tables:
            table += [self.pool.allocate() for _ in range(missing)]
        if window:
            seq.window_table += [window.allocate() for _ in range(missing_window)]
        return True

    def _free_pages(self, seq: Sequence) -> None:
        for table in seq.page_tables:
            self.pool.free(table)
            table.clear()
        if self.window_pool:
            self.window_pool.clear(seq.window_table)
        seq.hashed_pages = seq.strategy.cached = 0
        seq.step_input, seq.reused_pages = None, False
