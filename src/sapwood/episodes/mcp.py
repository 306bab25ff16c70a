"""The tools of an MCP server, through the official client."""

import os
import shlex
from base64 import b64decode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sapwood.episodes.tools import Content, Tool
from sapwood.errors import SapwoodError, first_line, require


@contextmanager
def connect(server: str, seconds: float) -> Iterator[list[Tool]]:
    """`server` is a URL or a command. All of a process's episodes share one session with it."""
    require("mcp", "mcp", "rollout.mcp")
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, MCPError, StdioServerParameters
    from mcp.types import CONNECTION_CLOSED, INTERNAL_ERROR, REQUEST_TIMEOUT

    def call(name: str, /, **arguments: Any) -> Content:
        try:
            result = portal.call(client.call_tool, name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code not in (CONNECTION_CLOSED, INTERNAL_ERROR, REQUEST_TIMEOUT):
                raise ValueError(error.message) from None  # the server has answered, and refused the call
            raise ConnectionError(f"the MCP server did not answer: {_gist(error)}") from error
        content = _content(result)
        if result.is_error:
            raise ValueError(content if isinstance(content, str) else "The call failed.")
        return content

    with ExitStack() as stack:
        portal, listed = stack.enter_context(start_blocking_portal()), []
        try:
            transport: Any = server
            if not server.startswith(("http://", "https://")):
                command, *words = shlex.split(server)
                transport = StdioServerParameters(command=command, args=words, env=dict(os.environ))
            opening = Client(transport, read_timeout_seconds=seconds)
            client, cursor = stack.enter_context(portal.wrap_async_context_manager(opening)), None
            while True:
                page = portal.call(partial(client.list_tools, cursor=cursor))
                listed += page.tools
                if not (cursor := page.next_cursor):
                    break
        except Exception as error:
            raise SapwoodError(
                f"rollout.mcp: cannot list the tools of {server}: {_gist(error)}. Check that it runs by itself."
            ) from None
        if not listed:
            raise SapwoodError(f"rollout.mcp: {server} has no tools. Name another server.")
        yield [Tool(_schema(tool), partial(call, tool.name)) for tool in listed]


def _schema(tool: Any) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _content(result: Any) -> Content:
    def part(block: Any) -> dict[str, Any]:
        if block.type == "image":
            return {"type": "image", "image": {"bytes": b64decode(block.data)}}
        text = getattr(getattr(block, "resource", block), "text", None) or getattr(block, "uri", None)
        return {"type": "text", "text": f"[{block.type}]" if text is None and block.type != "text" else str(text or "")}

    parts = list(map(part, result.content))
    if any(each["type"] == "image" for each in parts):
        return parts
    return "\n".join(each["text"] for each in parts) if parts else str(result.structured_content or "")


def _gist(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error)
