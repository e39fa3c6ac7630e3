"""Threads whose stop comes after the verdict, or needs a yield to gevent."""

import pytest


def test_an_exit_hook_excuses_one_thread_from_each_line(project):
    project.tests("""
        import atexit

        def by_method():
            atexit.register(Spooler().start().close)

        def drain(stop):
            stop.wait()

        def idle(stop):
            stop.wait()

        def test_first():
            by_method()

        def test_second():
            by_method()

        def test_by_event():
            threading.Thread(target=drain, args=[stop := threading.Event()], daemon=True).start()
            atexit.register(stop.set)

        def test_unregistered():
            threading.Thread(target=idle, args=[stop := threading.Event()], daemon=True).start()
            atexit.register(stop.set)
            atexit.unregister(stop.set)
    """)
    exempt = {leak["test"].rpartition("::")[2]: leak["exempt"] for leak in project.run().leaks}
    assert exempt == {"test_first": True, "test_second": False, "test_by_event": True, "test_unregistered": False}


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        ("    session.config.add_cleanup(kept[0].close)", 0),
        ("def pytest_unconfigure():\n    kept[0].close()", 0),
        ("", 1),
    ],
)
def test_a_conftest_may_stop_its_thread_as_pytest_ends(project, stop, status):
    project.tests(f"def pytest_sessionstart(session):\n    kept.append(Spooler().start())\n{stop}", "conftest.py")
    project.tests("def test_it(): pass")
    assert project.run().status == status


def test_under_gevents_patches(project):
    pytest.importorskip("gevent")
    project.write("conftest.py", "from gevent import monkey\nmonkey.patch_all()")
    project.tests("""
        def test_brief():
            threading.Thread(target=time.sleep, args=[0.05]).start()

        def test_endless():
            Spooler().start()
    """)
    assert project.run().blamed == [("test_endless", "Spooler.spool")]
