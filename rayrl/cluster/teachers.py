"""The teacher's engines as one worker group."""

from rayrl import notices
from rayrl.errors import Refused

from .supervision import Ref
from .worker_group import WorkerGroup


class TeacherWorkerGroup(WorkerGroup):
    replaces_on_error = True  # its engine's process may have died

    async def teach(self, group: Ref) -> Ref:
        """Returns the group with the teacher's log-probs, if it has engines. Raises ActorLost or Refused."""
        try:
            return (await self.call("teach", group))[1][0] if self._actors else group
        except Refused as error:
            self._supervisor.once(notices.TEACHER_REFUSED, error=error)
            raise
