"""Jobs that share Ray calls still get their own results, in their own time."""

import asyncio

import pytest
import ray

from rayrl.cluster.courier import MAX_JOBS_PER_CALL, Courier
from rayrl.cluster.supervision import ActorRaised, Replaceable, Supervisor
from rayrl.config.cluster import ClusterConfig
from rayrl.loops.protocols import ActorLost
from rayrl.parcels import ParcelActor, parcels_of, unpack


class Adder(ParcelActor):
    async def start(self):
        self.gate = asyncio.Event()

    async def ping(self):
        return []

    async def add(self, held, *numbers):
        if held:
            await self.gate.wait()
        return len(numbers), sum(numbers)

    async def open_gate(self):
        self.gate.set()

    async def num_jobs(self):
        return len(self._jobs)


@pytest.fixture
def play():
    def run(scenario):
        async def main():
            supervisor = Supervisor(ClusterConfig())
            actor = Replaceable("adder", ray.remote(Adder).remote, tuple, supervisor, lambda: None)
            try:
                await actor.start()
                await supervisor.run(asyncio.wait_for(scenario(actor, Courier(actor, "add", supervisor)), 60))
            finally:
                actor.stop()

        asyncio.run(main())

    return run


def values(results):
    slots = [slot for _, slot in results]
    return unpack(slots, ray.get(parcels_of(slots)))


def test_jobs_share_parcels_and_keep_their_own_results(play):
    async def scenario(actor, courier):
        numbers = range(2 * MAX_JOBS_PER_CALL + 1)
        first = await asyncio.gather(*(courier.call(False, number) for number in numbers))
        assert values(first) == list(numbers)
        assert len(parcels_of(slot for _, slot in first)) == 3
        second = await asyncio.gather(*(courier.call(False, slot, first[-1][1], 1000) for _, slot in first))
        assert [summary for summary, _ in second] == [3] * len(numbers)
        assert values(second) == [number + numbers[-1] + 1000 for number in numbers]

        cancelled, slow, quick = (asyncio.create_task(courier.call(n < 3, n)) for n in (1, 2, 3))
        assert values([await quick]) == [3] and not slow.done()
        cancelled.cancel()
        await actor.handle.open_gate.remote()
        assert values([await slow]) == [2]
        assert await actor.handle.num_jobs.remote() == 0

    play(scenario)


def test_a_failure_reaches_the_unfinished_jobs_of_its_call(play):
    async def scenario(actor, courier):
        held, quick = (asyncio.create_task(courier.call(n == 1, n)) for n in (1, 2))
        finished = await quick
        errors = await asyncio.gather(courier.call(True, 1), courier.call(False, "text"), return_exceptions=True)
        assert all(isinstance(error, ActorRaised) and isinstance(error.cause, TypeError) for error in errors)
        assert not held.done()

        unsent = asyncio.create_task(courier.call(False, 3))
        actor.fail(actor.handle, "it hung")
        with pytest.raises(ActorLost, match="it hung"):
            await held
        with pytest.raises(ActorLost, match="adder is down"):
            await unsent
        assert values([finished]) == [2]

    play(scenario)
