"""Where the watchdog waits for its turn at the interpreter, with meters that are made up."""

from types import SimpleNamespace

import pytest

from leakguard._cpython.patches import Patches
from leakguard._cpython.real import FREE_THREADED
from leakguard._kinds.blocking.hooks import turns


@pytest.mark.skipif(FREE_THREADED, reason="no thread waits for the interpreter")
@pytest.mark.parametrize(
    ("threads", "elapsed", "waits", "moves"),
    [
        pytest.param(1, 0.2, 600, [], id="behind one long call"),
        pytest.param(1, 0.02, 600, [], id="passed over for a moment"),
        pytest.param(1, 0.2, 6000, [{1}], id="passed over for long"),
        pytest.param(2, 0.02, 1, [{1}], id="beside another thread"),
    ],
)
def test_it_moves_to_the_loops_core_only_if_it_must(monkeypatch, threads, elapsed, waits, moves):
    moved, patches = [], Patches(pytest.fail, pytest.fail)
    meters = SimpleNamespace(waits=lambda: waits, allowed_cores=lambda: {0, 1}, move_to=moved.append)
    monkeypatch.setattr(turns, "meters", meters)
    monkeypatch.setattr(turns, "_count_threads", lambda: threads)
    watchdogs = turns.Turns(patches)
    try:
        watchdogs.ask(1, False)
        watchdogs.account_for(elapsed)
        watchdogs.ask(1, False)
    finally:
        watchdogs.reset()
        patches.undo()
    assert moved == moves
