import asyncio

import pytest

from emberfs.runtime import eager


async def test_work_that_does_not_wait_is_done_at_once():
    done = []

    async def work():
        done.append(True)

    assert eager.begin(work()) is None
    assert done


@pytest.mark.parametrize("early", [False, True])
async def test_the_rest_goes_on_once_what_it_awaits_is_done(early):
    awaited, got = asyncio.get_running_loop().create_future(), []

    async def work():
        got.append(await awaited)
        await asyncio.sleep(0)
        got.append(asyncio.current_task())

    task = asyncio.create_task(eager.begin(work()))
    if not early:
        await asyncio.sleep(0)
    awaited.set_result(7)
    await task
    assert got == [7, task]


@pytest.mark.parametrize("early", [False, True])
async def test_a_cancellation_reaches_the_work_and_what_it_awaits(early):
    awaited, heard = asyncio.get_running_loop().create_future(), []

    async def work():
        try:
            await awaited
        except asyncio.CancelledError:
            heard.append(True)
            raise

    task = asyncio.create_task(eager.begin(work()))
    if not early:
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert awaited.cancelled()
    assert heard
