"""The command line, with a bug in each stage of a batch that the batch's metadata can name."""

from collections import Counter

from denoised.cli import main
from denoised.gateway.batches import run, scheduler

RAISED = Counter()


def plant(method, applies=lambda *_: True):
    really = getattr(run.BatchRun, method)

    async def buggy(batch, *arguments):
        request = batch._request
        times = int(request.metadata.get(method, 0))
        if RAISED[request.id] < times and applies(*arguments):
            RAISED[request.id] += 1
            raise KeyError("private text")
        return await really(batch, *arguments)

    setattr(run.BatchRun, method, buggy)


if __name__ == "__main__":
    scheduler._POLL_S = 0.05
    plant("_validate")
    plant("_assemble")
    plant("_commit", lambda outcomes, _: any(one.request.line == 3 for one in outcomes))
    commit = run.BatchRun._commit

    async def commit_singly(batch, outcomes, window):
        for some in [[one] for one in outcomes] or [[]]:
            await commit(batch, some, window)

    run.BatchRun._commit = commit_singly  # so that the lines before the third are always written
    main()
