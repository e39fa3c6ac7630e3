"""macOS, by simulation."""


def test_where_psutil_only_numbers_the_threads(project):
    project.write(
        "early.py",
        """
        import psutil, types

        real = psutil.Process.threads
        psutil.Process.threads = lambda self: [types.SimpleNamespace(id=n + 1) for n in range(len(real(self)))]
    """,
    )
    project.tests("""
        import _thread

        def test_python_thread():
            Spooler().start()

        def test_native_thread():
            _thread.start_new_thread(time.sleep, (60,))
    """)
    result = project.run("-p", "early", "--leakguard-kinds=native-thread")
    assert [leak["test"] for leak in result.leaks] == ["test_it.py::test_native_thread"]
