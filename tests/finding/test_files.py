"""The kind `file`."""

import re

APP = """
    import atexit, gc, gzip, logging, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile

    kept = []

    def in_a_cycle(thing):
        cycle = [thing]
        cycle.append(cycle)

    def leaks_dropped(root):
        open(root / "a", "w").write("flushed")
        assert (root / "a").read_text() == "flushed"

    def leaks_kept(root):
        kept.append(pathlib.Path(root, "a").open("wb"))

    def leaks_in_a_cycle(root):
        in_a_cycle(open(root / "a", "w"))
        gc.collect()

    def leaks_through_gzip(root):
        kept.append(gzip.open(root / "a", "w"))

    def leaks_folder(root):
        tempfile.mkdtemp(dir=root)

    def leaks_folder_object(root):
        tempfile.TemporaryDirectory(dir=root)

    def leaks_path(root):
        with tempfile.NamedTemporaryFile(dir=root, delete=False):
            pass

    def leaks_path_and_file(root):
        kept.append(tempfile.NamedTemporaryFile(dir=root))

    def leaks_named_file(root):
        tempfile.NamedTemporaryFile(dir=root)

    def leaks_descriptor(root):
        os.remove(tempfile.mkstemp(dir=root)[1])

    def leaks_connection(root):
        with sqlite3.connect(root / "db") as connection:  # this commits, and does not close
            connection.execute("create table t (a)")
        del connection
        gc.collect()

    def leaks_kept_connection(root):
        kept.append(sqlite3.connect(":memory:"))

    def tidy_files(root):
        for _ in range(300):
            with open(root / "a", "w") as file:
                in_a_cycle(file)
                gc.collect(0)
        open(root / "a", "rb", buffering=0).close()
        open(2, "w", closefd=False)

    def tidy_temporaries(root):
        with tempfile.TemporaryDirectory(dir=root), tempfile.NamedTemporaryFile(dir=root), tempfile.TemporaryFile():
            shutil.rmtree(tempfile.mkdtemp(dir=root))
        descriptor, path = tempfile.mkstemp(dir=root)
        with os.fdopen(descriptor, "w"):
            os.replace(path, root / "whole")
        descriptor, path = tempfile.mkstemp(dir=root)
        os.close(descriptor)
        os.remove(path)

    def tidy_connection(root):
        in_a_cycle(connection := sqlite3.connect(root / "db"))
        cursor = connection.execute("select 1")
        connection.close()
        del connection, cursor
        gc.collect()

    class Handler(logging.Handler):
        def __init__(self, path):
            super().__init__()
            self.files = [open(path, "w")]

    def tidy_logging(root):
        kept.extend([logging.FileHandler(root / "a"), logging.StreamHandler(open(root / "b", "w"))])
        kept.append(Handler(root / "c"))

    class Spool:
        def __init__(self, path):
            self.file, self.cycle = open(path, "w"), self

        def __del__(self):
            self.file.close()

    def tidy_later(root):
        Spool(root / "a")
        atexit.register(shutil.rmtree, tempfile.mkdtemp(dir=root))

    def tidy_import(root):
        import journal

    def tidy_pipes(root):
        kept.append(child := subprocess.Popen([sys.executable, "-c", ""], stdout=subprocess.PIPE))
        child.wait()

    def note(path):
        open(path, "w")
"""


def test_what_is_left_and_what_is_not(project):
    project.write("app.py", APP)
    project.write("journal.py", "file = open(__file__)")
    project.write("conftest.py", "import app\ndef pytest_collection_finish(): app.note('before any test')")
    names = re.findall(r"def ((?:leaks|tidy)_\w+)", APP)
    project.tests(f"""
        import app, tempfile

        @pytest.mark.parametrize("name", {names})
        def test_it(name, tmp_path):
            getattr(app, name)(tmp_path)

        def test_its_own(tmp_path):
            kept.extend([open(tmp_path / "a", "w"), tempfile.mkdtemp(dir=tmp_path)])
    """)
    result = project.run("--leakguard-kinds=all", "--basetemp=temporary")
    assert (result.marked("failure"), result.report["run"]["faults"]) == ([], [])
    assert result.blamed == sorted((f"test_it[{name}]", name) for name in names if name.startswith("leaks"))
    assert {(leak["kind"], leak["origin"]["file"]) for leak in result.leaks} == {("file", "app.py")}


def test_blocks_programs_and_exemptions(project):
    project.write("app.py", APP)
    project.write("main.py", "import app\napp.note('notes')")
    result = project.cli("run", "--kinds=file", "main.py")
    assert result.status == 1
    assert "1 file left behind" in result.output

    project.tests("""
        import app, io, leakguard, sqlite3

        def test_it():
            before = open, sqlite3.connect
            with pytest.raises(leakguard.LeakError) as caught, leakguard.no_leaks(kinds=["file"]):
                app.note("notes")
            assert [(leak.function, leak.name) for leak in caught.value.leaks] == [("app.note", "notes")]
            assert open is io.open is before[0] and sqlite3.connect is before[1]
    """)
    assert project.python("-m", "pytest").status == 0
    project.run("--leakguard-kinds=file", "--leakguard-exemptions=known.toml", "--leakguard-baseline")
    result = project.run("--leakguard-kinds=file", "--leakguard-exemptions=known.toml")
    assert (result.status, result.statuses) == (0, ["live"])


def test_the_hooks_do_not_show(project):
    project.write(
        "app.py",
        """
        import sqlite3, tempfile
        from io import open as bound_early

        class Store:
            opener, connect = open, sqlite3.connect

        def save(path, opener=open):
            opener(path, "wb").close()
            bound_early(path, "wb").close()
            open(path, "wb")
            tempfile.mkdtemp()

        def drop(path):
            open(path)
        """,
    )
    project.tests("""
        import copy, inspect, io, pickle, sqlite3, tempfile, traceback, warnings
        from unittest import mock
        from blockbuster import blockbuster_ctx
        from pyfakefs.fake_filesystem_unittest import Patcher
        import app

        def test_they_are_like_the_originals():
            for function in (open, sqlite3.connect, tempfile.mkdtemp):
                assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
            assert open is io.open and inspect.isbuiltin(open) and "encoding" in inspect.signature(open).parameters
            app.Store().opener(__file__, "rb").close()
            (connection := app.Store().connect(":memory:")).close()
            assert type(connection) is sqlite3.Connection
            with pytest.raises(FileNotFoundError) as caught:
                open("missing", "rb")
            assert [each.filename for each in traceback.extract_tb(caught.tb)] == [__file__]

        def test_fakes():
            with Patcher(patch_default_args=True):
                app.save("fake")
            assert not os.path.exists("fake")
            with mock.patch("builtins.open", mock.mock_open()) as opened:
                app.drop("mocked")
            opened.assert_called_once_with("mocked")
            with mock.patch("builtins.open", autospec=True):
                app.drop("mocked")

        async def test_warnings_name_the_users_line():
            with warnings.catch_warnings(record=True) as caught, blockbuster_ctx():
                warnings.simplefilter("always")
                app.drop(__file__)
            assert [(each.category, each.filename) for each in caught] == [
                (EncodingWarning, app.__file__), (ResourceWarning, app.__file__)
            ]
            assert str(caught[1].message).startswith("unclosed file <_io.TextIOWrapper name=")

        def test_a_warning_that_is_an_error(monkeypatch):
            seen = []
            monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: seen.append(unraisable.exc_type))
            with warnings.catch_warnings():
                warnings.simplefilter("error", ResourceWarning)
                app.drop(__file__)
            assert seen == [ResourceWarning]
    """)
    env = {"PYTHONWARNDEFAULTENCODING": "1"}
    assert project.python("-m", "pytest", "-p", "asyncio", env=env).status == 0
    result = project.run("--leakguard-kinds=file", env=env)
    assert (result.marked("failure"), result.report["run"]["faults"]) == ([], [])
    assert result.blamed == [("test_a_warning_that_is_an_error", "drop"), ("test_warnings_name_the_users_line", "drop")]
