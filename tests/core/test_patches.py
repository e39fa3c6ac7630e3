"""A library may reshape a private function in any release. The user's calls must then still work."""

import pytest

from leakguard._cpython.patches import Patches


@pytest.fixture
def told():
    return []


@pytest.fixture
def patches(told):
    patches = Patches(told.append, told.append)
    yield patches
    patches.undo()


def fixed_signature(original):
    def report(worker, result):
        return original(worker, result)

    return report


@pytest.mark.parametrize("how", ["before", "after"])
def test_static_and_class_methods_bind_as_they_did(patches, told, how):
    class Worker:
        @staticmethod
        def static(*args):
            return args

        @classmethod
        def of_class(cls, *args):
            return cls, *args

    class Child(Worker):
        pass

    heard = []
    for name in ("static", "of_class"):
        getattr(patches, how)(Worker, name, lambda *call: heard.append(call))
    assert (Child().static(1), Child().of_class(1), len(heard)) == ((1,), (Child, 1), 2)
    assert (Child.static(), told) == ((), [])


@pytest.mark.parametrize(
    ("changed", "use"),
    [
        (lambda self, result, error: result, lambda worker: worker.report(1, None)),
        (lambda self, result, error=None: result, lambda worker: worker.report(1, None)),
        (lambda self, result, *, error=None: result, lambda worker: worker.report(1, error=None)),
        (lambda self: 1, lambda worker: worker.report()),
        (staticmethod(lambda result: result), lambda worker: worker.report(1)),
        (property(lambda self: 1), lambda worker: worker.report),
    ],
)
def test_a_function_that_has_changed_is_left_alone_and_named(patches, told, changed, use):
    worker_class = type("Worker", (), {"report": changed})
    with patches.hooking("jobs"):
        patches.wrap(worker_class, "report", fixed_signature)
    assert use(worker_class()) == 1
    assert ["Worker.report has changed" in each for each in told] == [True]


def test_another_tools_wrapper_is_no_change(patches, told):
    worker_class = type("Worker", (), {"report": lambda *args, **kwargs: args[1]})
    patches.wrap(worker_class, "report", fixed_signature)
    assert (worker_class().report(1), worker_class.report.__code__.co_name, told) == (1, "report", [])
