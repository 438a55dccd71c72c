"""The actor's end of a worker's socket."""

import asyncio
import socket

from rayrl.actors.workers import ToActor, ToWorker


def test_a_message_that_comes_in_pieces_outlasts_any_number_of_timeouts():
    messages = [("first", "x" * 20), ("second",)]
    recorded, recorder = socket.socketpair()
    with recorded, recorder:
        for message in messages:
            ToActor(recorder).send(message)
        data = recorded.recv(1 << 16)

    async def main():
        ours, theirs = socket.socketpair()
        link, received = await ToWorker.open(ours), []
        with theirs:
            for start in range(0, len(data), 5):
                theirs.sendall(data[start : start + 5])
                while message := await link.receive(0.002):
                    received.append(message)
            assert not link.has_ended
        while message := await link.receive(60):
            received.append(message)
        link.close()
        return received, link.has_ended

    assert asyncio.run(main()) == (messages, True)
