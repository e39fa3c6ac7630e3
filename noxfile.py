"""`nox` runs every check on every supported stack. A Python that is missing is fetched through micromamba."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nox

nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "tests", "oldest", "scenarios", "clients", "prometheus", "install"]

PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"]
OLDEST = [
    "pytest==8.0.0",
    "pytest-asyncio==0.23.5",
    "anyio==4.0.0",
    "trio==0.22.2",  # that anyio cannot use a recent one's threads
    "filelock==3.12.2",
    "psutil==5.9.4",
    "tomlkit==0.11.6",
]
PYTEST = ["pytest", "-p", "leakguard", "--leakguard-strict", "-n", "auto"]
CONDA_FORGE = ["--override-channels", "-c", "conda-forge"]
SHARED = Path("../shared")
SCENARIOS = SHARED / "scenarios/check.py"
FEATURES = ["harm", "defaults", "hangs", "cancellation", "growth"]  # the folders of ../shared/open that pass
# For each suite of tests/trials/published: the level, the function at fault, a release with the bug, and its fix.
CANCELLATION_BUGS = {
    "asyncpg": ("once", "asyncpg.connect_utils._connect", "0.30.0", "0.31.0"),
    "httpcore": ("once", "httpcore._async.connection_pool.AsyncConnectionPool.handle_async_request", "1.0.2", "1.0.3"),
    "psycopg_pool": ("once", "psycopg_pool.pool_async.AsyncConnectionPool._getconn_with_check_loop", "3.2.7", "3.3.4"),
    "sqlalchemy": ("repeated", "sqlalchemy_app.count", "1.4.39", "1.4.40"),  # on the asyncpg from above
}
CACHE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}  # the tests start Python hundreds of times


def find_python(version: str) -> str | None:
    """On PATH, among pyenv's versions, or fetched before."""
    name = f"python{version}"
    folders = [*Path.home().glob(f".pyenv/versions/{version}.*/bin"), Path(f".nox/{name}/bin").absolute()]
    for found in filter(None, [shutil.which(name), *(shutil.which(name, path=folder) for folder in folders)]):
        if subprocess.run([found, "-V"], capture_output=True, check=False).returncode == 0:  # a shim may not run
            return found
    return None


def environment(session: nox.Session, version: str, *requirements: str) -> Path:
    """Make a fresh virtual environment, and return its `bin`."""
    if find_python(version) is None and shutil.which("micromamba"):
        packages = [f"python={version.removesuffix('t')}", *(["python-freethreading"] if "t" in version else [])]
        session.run("micromamba", "create", "-qy", "-p", f"./.nox/python{version}", *CONDA_FORGE, *packages)
    python = find_python(version) or session.error(f"Python {version} is not installed, and nor is micromamba")
    folder = Path(".nox", "".join(char for char in session.name if char.isalnum())).absolute()
    session.run(python, "-m", "venv", "--clear", str(folder))
    session.run(str(folder / "bin/pip"), "install", "--quiet", *requirements)
    return folder / "bin"


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    tools = environment(session, PYTHONS[0], "-e", ".[lint]")
    for tool, *arguments in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]):
        session.run(str(tools / tool), *arguments)


@nox.session(python=False)
@nox.parametrize("version", PYTHONS, ids=PYTHONS)
def tests(session: nox.Session, version: str) -> None:
    """With the newest of everything."""
    tools = environment(session, version, "-e", ".[test,neighbours]")
    session.run(str(tools / "python"), "-m", *PYTEST, *session.posargs, env=CACHE_BYTECODE)


@nox.session(python=False)
def oldest(session: nox.Session) -> None:
    """With the oldest Python and the floor of every dependency."""
    tools = environment(session, PYTHONS[0], "-e", ".[test,neighbours]", *OLDEST)
    # That pytest-asyncio leaves an open loop behind after each test, which the next `asyncio.run` drops.
    unclosed = ["-W", "ignore:unclosed:ResourceWarning"]
    session.run(str(tools / "python"), "-m", *PYTEST, *unclosed, *session.posargs, env=CACHE_BYTECODE)


@nox.session(python=False)
@nox.parametrize("version", PYTHONS, ids=PYTHONS)
def scenarios(session: nox.Session, version: str) -> None:
    """The acceptance scenarios, which are kept beside the repository."""
    if not SCENARIOS.exists():
        session.skip(f"{SCENARIOS} is not there")
    tools = environment(session, version, ".[test]")
    folders = [SCENARIOS.parent, *(SHARED / "open" / name for name in FEATURES)]
    session.run(str(tools / "python"), str(SCENARIOS), *map(str, folders), env=CACHE_BYTECODE)


# For each folder of tests/growth/published: a release with a published leak, its holder, and the release that fixed it.
PUBLISHED = {
    "aiohttp_cache": ("aiohttp==3.10.10", "aiohttp.web_app._build_middlewares", "aiohttp==3.10.11"),
    "anyio_loops": ("anyio==4.14.1", "anyio.lowlevel._run_vars", "anyio==4.15.0"),
    "nicegui_pages": ("nicegui==3.7.1", "nicegui.background_tasks.running_tasks", "nicegui==3.8.0"),
}


@nox.session(python=False)
@nox.parametrize("case", list(PUBLISHED), ids=list(PUBLISHED))
def published(session: nox.Session, case: str) -> None:
    """The kind growth names the holder in an old release, and is quiet on the fix."""
    leaking, holder, fixed = PUBLISHED[case]
    tools = environment(session, PYTHONS[0], ".", "pytest-asyncio", leaking)
    pytest = [str(tools / "pytest"), "-p", "leakguard", "--leakguard-repeat", "-p", "no:cacheprovider"]
    with session.chdir(f"tests/growth/published/{case}"):
        if f"with each round: {holder}" not in session.run(*pytest, silent=True, success_codes=[1]):
            session.error(f"it did not name {holder}")
        session.run(str(tools / "pip"), "install", "--quiet", fixed)
        session.run(*pytest)


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextlib.contextmanager
def serving(command: list[str | Path], ready: str, **options: object) -> Iterator[None]:
    """Run a server for the length of the block, which begins once it has printed `ready`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as server:
        try:
            lines = [""]
            while ready not in lines[-1]:
                lines.append(server.stdout.readline())
                if not lines[-1]:
                    raise RuntimeError(f"{command[0]} did not start:\n{''.join(lines)}")
            yield
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()


@contextlib.contextmanager
def databases(session: nox.Session) -> Iterator[dict[str, str]]:
    """Redis and PostgreSQL on loopback, from conda-forge. Gives the variables that name their ports."""
    # PostgreSQL refuses to run as root, and another user may not be able to read this checkout.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if user:
            shutil.chown(folder, user)
        servers = ["postgresql", "redis-server"]
        session.run("micromamba", "create", "-qy", "-p", f"{folder}/servers", *CONDA_FORGE, *servers)
        programs, data, options = folder / "servers/bin", folder / "data", {"user": user, "cwd": folder}
        initdb = [programs / "initdb", "--no-sync", "--no-locale", "--auth=trust", "--username=postgres", data]
        subprocess.run(initdb, stdout=subprocess.DEVNULL, check=True, **options)
        redis = [programs / "redis-server", "--bind", "127.0.0.1", "--save", "", "--port", redis_port := free_port()]
        with serving(redis, "Ready to accept connections", **options):
            postgres = [programs / "postgres", "-D", data, "-h", "127.0.0.1", "-k", "", "-p", port := free_port()]
            with serving(postgres, "ready to accept connections", **options):
                yield {"REDIS_PORT": redis_port, "POSTGRES_PORT": port}


@nox.session(python=False)
def clients(session: nox.Session) -> None:
    """Real clients against real servers."""
    tools = environment(session, PYTHONS[0], "-e", ".[clients]")
    with databases(session) as ports:
        session.run(
            str(tools / "python"), "-m", "pytest", "tests/clients", *session.posargs, env=CACHE_BYTECODE | ports
        )


@nox.session(python=False)
def cancellation(session: nox.Session) -> None:
    """The kind cancellation finds a published bug in an old release, and is quiet on the fix."""
    tools = environment(session, PYTHONS[0], ".", "pytest-asyncio", "greenlet", "psycopg[binary]")
    with databases(session) as ports:
        for library, (level, function, buggy, fixed) in CANCELLATION_BUGS.items():
            with tempfile.TemporaryDirectory() as folder:
                shutil.copytree("tests/trials/published", folder, dirs_exist_ok=True)
                # A library's awaits are tried only if it is the project.
                project = library if function.startswith(f"{library}.") else "app"
                Path(folder, "pyproject.toml").write_text(f"[project]\nname = '{project}'\n")
                pytest = [str(tools / "python"), "-m", "pytest", f"{library}_suite.py", "--asyncio-mode=auto"]
                pytest.append(f"--leakguard-cancel={level}")
                with session.chdir(folder):
                    session.run(str(tools / "pip"), "install", "--quiet", f"{library}=={buggy}")
                    output = session.run(*pytest, env=CACHE_BYTECODE | ports, silent=True, success_codes=[1])
                    if f"left something behind: {function}" not in output:
                        session.error(f"it did not name {function}:\n{output}")
                    session.run(str(tools / "pip"), "install", "--quiet", f"{library}=={fixed}")
                    if "leakguard: no leaks (off" not in session.run(*pytest, env=CACHE_BYTECODE | ports, silent=True):
                        session.error(f"{library} {fixed} was not tried")


@nox.session(python=False)
def prometheus(session: nox.Session) -> None:
    """The manual's alert, in a real Prometheus on loopback. micromamba fetches that from conda-forge."""
    tools = environment(session, PYTHONS[0], "-e", ".[test]")
    session.run("micromamba", "create", "-qy", "-p", "./.nox/prometheus-server", *CONDA_FORGE, "prometheus")
    env = CACHE_BYTECODE | {"PROMETHEUS": str(Path(".nox/prometheus-server/bin/prometheus").absolute())}
    session.run(str(tools / "python"), "-m", "pytest", "tests/monitor/test_alert.py", *session.posargs, env=env)


@nox.session(python=False)
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def install(session: nox.Session, source: str) -> None:
    """Alone in an empty environment, it names a leak when it is on and is silent when it is off."""
    with tempfile.TemporaryDirectory() as folder:
        requirement = f"git+{Path.cwd().as_uri()}"
        if source == "wheel":
            session.run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
            requirement = str(next(Path(folder).glob("*.whl")))
        pytest = str(environment(session, PYTHONS[0], requirement) / "pytest")
        shutil.copy("examples/first_leak/test_heartbeat.py", folder)
        with session.chdir(folder):
            if "leakguard" in session.run(pytest, "-q", silent=True):
                session.error("it spoke without -p leakguard")
            if "1 leaked task" not in session.run(pytest, "-p", "leakguard", silent=True, success_codes=[1]):
                session.error("it missed the leak")
