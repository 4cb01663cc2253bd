"""PostgreSQL and Redis servers of the tests' own, on loopback. Import the fixtures that a test needs."""

import contextlib
import glob
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile

import pytest

from tests.support.modes import eventually

_SHARED = pytest.StashKey()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def unprivileged():
    """Arguments for `subprocess` that drop root, which PostgreSQL refuses and which file modes do not bind."""
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}


@contextlib.contextmanager
def unprivileged_folder():
    with tempfile.TemporaryDirectory(prefix="degrade-test-") as folder:
        if ids := unprivileged():
            os.chown(folder, ids["user"], ids["group"])
        yield folder


def _program(name, package, *folders):
    found = shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    return found or pytest.skip(f"{name} was not found. Install {package} to run this test.")


class Postgres:
    PASSWORD = "s3cret-of-the-ledger"

    def __init__(self, *settings):
        self.psycopg = pytest.importorskip("psycopg")
        self.initdb = _program("initdb", "PostgreSQL", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
        # What the system has cached outlives a killed server, so fsync would only cost time.
        self.settings = settings or ("fsync=off",)
        self.port, self.numbers = free_port(), itertools.count()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(unprivileged_folder())
            with open(f"{self.folder}/password", "w") as file:
                file.write(self.PASSWORD)
            os.chmod(file.name, 0o644)
            command = [self.initdb, "-Ddata", "-Udegrade", "-Apassword", "--pwfile=password", "-EUTF8", "--no-locale"]
            subprocess.run([*command, "--no-sync"], cwd=self.folder, check=True, capture_output=True, **unprivileged())
            stack.callback(self.stop)
            self.start()
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def start(self):
        server = os.path.join(os.path.dirname(os.path.realpath(self.initdb)), "postgres")
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=200", *self.settings]
        command = [server, "-Ddata", f"-p{self.port}", *(f"-c{each}" for each in settings)]
        self.process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL, **unprivileged())
        eventually(self._answers, 60)

    def _answers(self):
        assert self.process.poll() is None, "PostgreSQL did not start"
        with contextlib.suppress(self.psycopg.OperationalError):
            return self.sql(self.url("postgres"), "SELECT 1")

    def stop(self):
        """As a crash would: with no checkpoint, and every connection cut."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, database):
        return f"postgresql://degrade:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, url, statement):
        with self.psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def new_database(self):
        name = f"test{next(self.numbers)}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)


@pytest.fixture
def postgres(request):
    """One server for the whole run, however many modules import this. A test that stops it starts it again."""
    stash = request.config.stash
    if _SHARED not in stash:
        stash[_SHARED] = Postgres().__enter__()
        request.config.add_cleanup(stash[_SHARED].__exit__)
    return stash[_SHARED]


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where a new ledger can go, on each database. Import `postgres` with it."""
    if request.param == "sqlite":
        return str(tmp_path / "ledger.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    command = [_program("redis-server", "Redis"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]

    def listens():
        assert server.poll() is None, "Redis did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(listens)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()
