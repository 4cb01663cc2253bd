import pytest

from tests.support.drill import drill


@pytest.mark.parametrize("dedupes", [False, True], ids=["plain", "dedupes"])
def test_killed_workers_and_a_restarted_server_lose_and_repeat_no_write(programs, location, dedupes, request):
    def restart():
        server = request.getfixturevalue("postgres")
        server.stop()
        server.start()

    programs.use(location)
    drill(programs, ["-m", "degrade", "worker", "app"], dedupes, midway=restart if "://" in location else None)
