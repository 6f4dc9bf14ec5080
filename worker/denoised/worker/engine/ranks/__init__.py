"""One model on several devices (`--tensor-parallel`), with one process, or rank, for each.

Rank 0 is the engine's own process. It schedules and samples, and alone holds the embedding and the
head. The other ranks, its followers, hold only their part of each layer (`models/partition.py`).

    runner.py      rank 0's `ModelRunner`, which has every rank run each pass
    leader.py      rank 0's side: starting, calling, watching and stopping the followers
    process.py     a follower's process
    follower.py    what a follower does for each call
    messages.py    the calls
    group.py       the all-reduce, on torch.distributed
    heartbeats.py  noticing that a rank is frozen
"""
