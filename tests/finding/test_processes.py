"""Child processes, however they start."""


def test_every_launcher(project):
    project.tests("""
        import uvloop

        def test_popen():
            kept.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]))

        def test_shell():
            kept.append(subprocess.Popen("LANG=C exec sleep 60", shell=True))

        def test_posix_spawn():
            os.posix_spawnp("sleep", ["sleep", "60"], os.environ)

        def test_fork():
            if os.fork() == 0:
                time.sleep(600)
                os._exit(0)

        def test_uvloop():
            async def launch():
                kept.append(await asyncio.create_subprocess_exec("sleep", "60"))
            kept.append(loop := uvloop.new_event_loop())
            loop.run_until_complete(launch())

        def test_zombie_keeps_its_status():
            kept.append(child := subprocess.Popen(["sh", "-c", "exit 7"]))
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)

        def test_status_is_still_there():
            assert kept[-1].wait() == 7
    """)
    result = project.run("--leakguard-scope=test", "--leakguard-grace=0.05")
    found = {leak["created_by"]["function"].split(".")[1]: leak["function"] for leak in result.leaks}
    programs = {"test_shell": "sleep", "test_posix_spawn": "sleep", "test_uvloop": "sleep"}
    assert found == {"test_popen": "python", "test_fork": "python", **programs}
    assert not result.marked("failure")


def test_a_child_that_passed_no_patch_is_found_at_the_end(project):
    project.tests("""
        import ctypes

        def test_it():
            libc, pid = ctypes.CDLL(None), ctypes.c_int()
            arguments = (ctypes.c_char_p * 3)(b"sleep", b"60", None)
            assert libc.posix_spawnp(ctypes.byref(pid), b"sleep", None, None, arguments, None) == 0
    """)
    assert [(leak["function"], leak["test"]) for leak in project.run().leaks] == [("sleep", None)]


def test_a_pool_is_its_workers_and_none_of_its_helpers(project):
    project.tests("""
        import anyio.to_process

        def render():
            time.sleep(600)

        def test_executor():
            kept.append(pool := concurrent.futures.ProcessPoolExecutor(1))
            pool.submit(int).result()

        def test_busy_executor():
            kept.append(pool := concurrent.futures.ProcessPoolExecutor(1))
            pool.submit(render)

        def test_pool():
            kept.append(multiprocessing.Pool(2))

        def test_tidy():
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                assert pool.submit(int).result() == 0
            kept.append(queue := multiprocessing.Queue())
            queue.put(1)
            assert anyio.run(anyio.to_process.run_sync, int) == 0
    """)
    result = project.run()
    assert result.blamed == [
        ("test_busy_executor", "render"),
        ("test_executor", "futures.process._process_worker"),
        ("test_pool", "pool.worker"),
        ("test_pool", "pool.worker"),
    ]
    assert result.status == 1
