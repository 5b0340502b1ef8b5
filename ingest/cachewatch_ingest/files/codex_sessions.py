"""The fork tree of Codex sessions, used to deduplicate the calls that a fork replays.

Codex logs no call id, so the id is a hash of the running token totals and the root session's id.
"""

from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from cachewatch.call import Call

type ParentBySession = dict[str, str | None]  # A session's parent is the one it was forked from.


class PendingForkCall(NamedTuple):
    """A call of a fork whose ancestors can still be in a later file or an earlier import."""

    file_name: str
    line_number: int
    session_id: str
    call: Call


class SessionTree:
    def __init__(self) -> None:
        self.parent_by_session: ParentBySession = {}
        self.pending_calls: list[PendingForkCall] = []

    def add_session(self, session_id: str, parent_id: str | None) -> None:
        self.parent_by_session[session_id] = parent_id or self.parent_by_session.get(session_id)

    def try_assign_call_id(
        self, call: Call, session_id: str, file_name: str, line_number: int
    ) -> bool:
        """Assign the final id of `call` and return True, or add `call` to `pending_calls`."""
        parents = self.parent_by_session
        if session_id and _find_root_session(session_id, parents) not in parents:
            self.pending_calls.append(PendingForkCall(file_name, line_number, session_id, call))
            return False
        assign_call_id(call, session_id, parents)
        return True


def assign_call_id(call: Call, session_id: str, parent_by_session: ParentBySession) -> None:
    """Replace the provisional `call.id` with a hash of it and the root of `session_id`."""
    root_id = _find_root_session(session_id, parent_by_session)
    call.id = xxh3_64_hexdigest(f"{root_id}\0{call.id}".encode())


def _find_root_session(session_id: str, parent_by_session: ParentBySession) -> str:
    """Return the oldest ancestor or, if the parents form a cycle, the smallest visited id."""
    visited_ids = {session_id}
    while parent_id := parent_by_session.get(session_id):
        if parent_id in visited_ids:
            return min(visited_ids)
        visited_ids.add(session_id := parent_id)
    return session_id
