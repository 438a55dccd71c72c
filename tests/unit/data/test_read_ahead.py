import asyncio
import threading
from contextlib import closing

import pytest

from rayrl.sessions.read_ahead import ReadAhead


class Counting:
    """A loader of the numbers from 1, which notes the threads that read it."""

    def __init__(self, end, error=StopIteration):
        self.at, self.end, self.error, self.threads = 0, end, error, set()

    def __next__(self):
        self.threads.add(threading.current_thread())
        if self.at == self.end:
            raise self.error
        self.at += 1
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state, saved):
        self.threads.add(threading.current_thread())
        self.at = state["at"]


def play(loader, scenario, position=None):
    async def main():
        with closing(ReadAhead(loader, depth=10)) as rows:
            await rows.start(position)
            await asyncio.wait_for(scenario(rows), 20)

    asyncio.run(main())
    (thread,) = loader.threads
    thread.join(20)
    assert thread is not threading.current_thread() and not thread.is_alive()


def test_it_reads_ahead_within_a_bound_and_keeps_the_position_of_what_was_taken():
    async def scenario(rows):
        assert await rows.take(25) == list(range(6, 31))
        while rows.loader.at < 40:
            await asyncio.sleep(0.01)
        assert rows.position == {"at": 30} and rows.loader.at <= 41

    play(Counting(1000), scenario, {"at": 5})


def test_the_end_comes_after_the_last_row():
    async def scenario(rows):
        assert [await rows.take(2) for _ in range(3)] == [[1, 2], [3], []]

    play(Counting(3), scenario)


def test_an_error_waits_for_its_turn():
    async def scenario(rows):
        assert await rows.take(3) == [1, 2, 3]
        with pytest.raises(ValueError, match="row 4"):
            await rows.take(1)
        assert rows.position == {"at": 3}

    play(Counting(3, ValueError("row 4")), scenario)
