import asyncio

from emberfs.runtime import Runtime
from emberfs.storage.pace import Pace


async def test_a_higher_limit_ends_a_wait_that_a_low_one_began():
    pace = Pace(Runtime().clock)
    pace.bytes_per_second = 1
    paying = asyncio.create_task(pace.pay(1 << 30, lambda: True))
    await asyncio.sleep(0.3)
    assert not paying.done()
    pace.bytes_per_second = 1 << 40
    await paying
