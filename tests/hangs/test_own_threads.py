"""A program does not notice leakguard's background threads."""

PROGRAM = """
    import gc, logging, os, queue, signal, sys, threading, warnings
    from leakguard._cpython.own_threads import OwnThread
    from leakguard._cpython.real import OWN_THREADS

    rounds, finalised_on, faults = queue.SimpleQueue(), set(), []

    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            finalised_on.add(threading.get_ident())

    def allocate(thread):
        while thread.sleep(0.001):
            threading.current_thread()
            rounds.put(len([[] for _ in range(5000)]))

    def next_round():
        while not rounds.empty():
            rounds.get()
        rounds.get(timeout=30)

    gc.set_threshold(500, 9)
    thresholds = gc.get_threshold()
    threads = [OwnThread(allocate, faults.append) for _ in range(2)]
    for thread in threads:
        thread.start()
    assert set(OWN_THREADS) == {thread.ident for thread in threads}

    for _ in range(40):
        Cycle()
        next_round()
        assert gc.isenabled()
    gc.collect()
    assert finalised_on == {threading.get_ident()}

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)
    next_round()
    assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if (child := os.fork()) == 0:
            os._exit(len(OWN_THREADS) + (gc.get_threshold() != thresholds))
    assert (os.waitpid(child, 0)[1], caught, sys.getprofile()) == (0, [], None)
    next_round()

    for thread in threads:
        thread.stop()
    assert (OWN_THREADS, faults, gc.get_threshold()) == ({}, [], thresholds)
    OwnThread(lambda thread: None, faults.append).start()
    assert OWN_THREADS == {}
    assert threading.enumerate() == [threading.main_thread()]
"""


def test_no_finaliser_signal_or_fork_notices_them(project):
    assert project.python(project.write("program.py", PROGRAM)).status == 0
