"""How far this process has come. Each ping reports it, and an actor whose count still moves is not hung."""

count = 0


def advance() -> None:
    global count
    count += 1
