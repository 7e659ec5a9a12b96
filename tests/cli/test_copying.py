"""What `drain` and `status --wait` say while they wait."""

from types import SimpleNamespace

from emberfs.cli import copying
from emberfs.proto.manager_pb2 import Copying, Service, Status


async def test_copies_that_stand_still_name_the_disk_that_is_down(monkeypatch, capsys):
    still = Status(copying=Copying(waiting=3), services=[Service(name="disk-4", state="down")])
    answers = [still, Status(healthy=True)]

    async def look():
        return answers.pop(0)

    monkeypatch.setattr(copying, "REPORT_SECONDS", -1)
    await copying.follow(SimpleNamespace(look=look), lambda status: status.healthy)
    assert "3 waiting, 0 B left; down: disk-4" in capsys.readouterr().err
