"""Orphans in unusual surroundings."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can mark a child")
ORPHAN = """
    def leave_an_orphan():
        subprocess.run("sleep 60 > /dev/null 2>&1 &", shell=True)
"""


def test_under_a_fork_server(project):
    project.tests(
        ORPHAN
        + """
    @pytest.mark.parametrize("target", [int, leave_an_orphan])
    def test_it(target):
        (child := multiprocessing.get_context("forkserver").Process(target=target)).start()
        child.join()
    """
    )
    assert [leak["test"] for leak in project.run().leaks] == ["test_it.py::test_it[leave_an_orphan]"]


def test_when_they_become_our_children_as_under_process_1(project):
    project.write("conftest.py", "import ctypes\nassert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # be a subreaper")
    project.tests(
        ORPHAN
        + """
    def test_guilty():
        leave_an_orphan()

    def test_innocent():
        os.waitpid(os.fork() or os._exit(0), 0)
    """
    )
    assert [leak["test"] for leak in project.run().leaks] == ["test_it.py::test_guilty"]


@pytest.mark.parametrize(
    "refusal",
    ["resource.setrlimit(10, (1024, 1024))", "resource.setrlimit = lambda *args: int('gVisor refuses')"],
)
def test_where_no_mark_can_be_set(project, refusal):
    project.write("early.py", f"import resource\n{refusal}")
    project.tests(f"{ORPHAN}\n    def test_it():\n        leave_an_orphan()")
    result = project.run("-p", "early")
    assert (result.status, "not watched: orphaned" in " ".join(result.output.split())) == (0, True)
    assert "leakguard: no leaks" not in result.output
