"""The teacher's engines as one fleet."""

from collections.abc import Callable

from rayrl.errors import Refused

from .pool import ActorPool
from .supervision import Handle, Ref, Supervisor


class TeacherFleet(ActorPool):
    replaces_on_error = True  # its engine's process may have died

    def __init__(self, create: Callable[[str, int], Handle], size: int, supervisor: Supervisor) -> None:
        super().__init__("teacher", create, size, supervisor)
        self._warn_once = supervisor.warn_once

    async def teach(self, group: Ref) -> Ref:
        """The group with the teacher's log-probs, if it has engines. Raises ActorLost or Refused."""
        try:
            return (await self.call("teach", group))[1][0] if self._actors else group
        except Refused as error:
            self._warn_once("teacher", f"The teacher refused a group. Such groups are left out, and counted: {error}")
            raise
