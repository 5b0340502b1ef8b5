"""The supported coding agents, and the line types that identify each agent's log."""

from typing import Final

from cachewatch.call import BadRecordError

CLAUDE_CODE: Final = "claude-code"
CODEX: Final = "codex"
PI: Final = "pi"

# Maps a line's `type` to the agent that writes it and the other keys that the line must have.
AGENT_AND_KEYS_BY_LINE_TYPE: Final[dict[str, tuple[str, tuple[str, ...]]]] = {
    **dict.fromkeys(("assistant", "user"), (CLAUDE_CODE, ("message", "timestamp"))),
    **dict.fromkeys(("system", "attachment", "progress"), (CLAUDE_CODE, ("sessionId",))),
    **dict.fromkeys(
        ("summary", "file-history-snapshot", "queue-operation", "permission-mode", "last-prompt"),
        (CLAUDE_CODE, ()),
    ),
    **dict.fromkeys(
        ("session_meta", "turn_context", "event_msg", "response_item"), (CODEX, ("payload",))
    ),
    "message": (PI, ("message", "timestamp")),
    **dict.fromkeys(("session", "model_change", "thinking_level_change"), (PI, ("timestamp",))),
}
_AGENT_BY_CALL_LINE_TYPE: Final = {"assistant": CLAUDE_CODE, "event_msg": CODEX, "message": PI}


def check_line_type(line_type: str, agent: str) -> None:
    """Raise `BadRecordError` if `line_type` holds another agent's calls. Allow unknown types."""
    if (line_agent := _AGENT_BY_CALL_LINE_TYPE.get(line_type, agent)) != agent:
        raise BadRecordError(
            f"a {line_agent} line is in a {agent} log: import each log as a separate file"
        )
