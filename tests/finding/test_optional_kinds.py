"""Timers, sockets and native threads, which are off by default."""

SUITE = """
    import _thread, socket, uvloop

    def refresh():
        pass

    async def arm():
        loop = asyncio.get_running_loop()
        loop.call_later(99, refresh)
        loop.call_at(loop.time() + 99, refresh).cancel()
        loop.call_later(0, refresh)
        await asyncio.wait_for(asyncio.sleep(0.001), 99)

    async def test_timer():
        await arm()

    def test_uvloop_timer():
        uvloop.run(arm())

    def test_socket():
        kept.append(socket.create_server(("127.0.0.1", 0)))
        socket.socket().close()

    def test_uvloop_socket():
        async def connect():
            with socket.create_server(("127.0.0.1", 0)) as server:
                kept.append(await asyncio.open_connection(*server.getsockname()))
                kept.append(server.accept()[0])
        kept.append(loop := uvloop.new_event_loop())
        loop.run_until_complete(connect())

    def test_native_thread():
        _thread.start_new_thread(time.sleep, (99,))
        Spooler().start().close()

    @on_loop("module")
    async def test_a_loops_own_sockets():
        pass
"""


def test_they_are_found_when_asked_for(project):
    project.tests(SUITE)
    result = project.run(
        "--leakguard-kinds=timer,socket,native-thread", "--leakguard-scope=test", "--leakguard-grace=0.1"
    )
    assert [(leak["test"].rpartition(":")[2], leak["kind"]) for leak in result.leaks] == [
        ("test_timer", "timer"),
        ("test_uvloop_timer", "timer"),
        ("test_socket", "socket"),
        ("test_uvloop_socket", "socket"),
        ("test_uvloop_socket", "socket"),
        ("test_native_thread", "native-thread"),
    ]
    assert result.leaks[0]["function"] == "test_it.refresh"


def test_they_are_ignored_otherwise(project):
    project.tests(SUITE)
    assert {leak["kind"] for leak in project.run().leaks} == {"resource"}  # the loop and its connection


def test_a_list_of_kinds_replaces_the_default(project):
    project.tests("async def test_it(): Pump().start(), Spooler().start()")
    assert [leak["kind"] for leak in project.run("--leakguard-kinds=thread").leaks] == ["thread"]
