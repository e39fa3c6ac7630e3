"""Who waits for whom: for the wait report, for deadlocks, for the monitor's `stuck` and for leak reports.

To ask what a task or thread waits on, who holds that, and the line that took it:

    rows = Rows(WaitGraph(session, pause, known_tasks), watch.own)  # one for each sample, then drop it
    row = rows.of(task)  # None if it has ended
    row.at, row.waits_for  # the innermost line of own code, and "the lock", "a connection", "an event", ...
    row.holders  # each has `function`, `took_at`, `number` and `has_ended`
    cause_of(row, where)  # "the lock that Bank.spend took at bank.py:15", where `where` spells a `Place`

Any thread may ask. The first question about a lock, a semaphore or a plain future scans all tasks, and calls `pause`
meanwhile. Holders come from the `with` blocks that tasks and threads are in, and from each `Lender`'s loans.

| module | job |
|---|---|
| `wait`, `waiter`, `hooks/` | Read what one task or thread waits on. |
| `graph`, `holds` | Links waiters to what they await and to holders. |
| `rows` | Plain facts and words for one waiter. |
| `awaits` | Direct waits between tasks, for leak reports. |
| `reach` | What running code could still touch. |
| `stuck`, `regions`, `timeouts`, `keepers` | The proof that nothing can wake a task. |
| `deadlocks`, `rescuers`, `unblock` | The verdict on a thread that waits, and the end of its wait. |
| `crashes` | Tasks that died, and so may not have delivered. |
"""
