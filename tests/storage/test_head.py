"""What a chain's head plans its updates from."""

from types import SimpleNamespace

from emberfs.storage import head
from emberfs.storage.record import DAMAGED, Record


async def test_an_entry_that_a_failed_repair_restored_is_planned_from(monkeypatch):
    """Planning from the damaged one would refuse a write, or never free the restored blocks."""
    restored, index = Record.decode(b"key", None), {b"key": DAMAGED}

    async def restore_but_leave_a_bad_block(replica, key):
        index[key] = restored
        return False

    monkeypatch.setattr(head, "repair", restore_but_leave_a_bad_block)
    engine = SimpleNamespace(records=lambda keys: [index[key] for key in keys])
    planner = SimpleNamespace(_engine=engine, _replica=None)
    assert await head.Head._records(planner, [b"key"]) == [restored]
