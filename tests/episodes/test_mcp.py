"""The official client against a server of the official SDK's, in a process of its own."""

import shlex
import sys

import pytest

from sapwood.episodes.player import Task
from sapwood.errors import SapwoodError
from tests.support.episodes import Scripted, call, player_of
from tests.support.tiny import save_model

pytest.importorskip("mcp")

SERVER = '''
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums", log_level="CRITICAL")

@server.tool()
def halve(name: int) -> int:
    """Halves a number."""
    return name // 2 if name else os._exit(1)

server.run()
'''


def test_a_servers_tools_its_refusals_and_its_death(tmp_path):
    (script := tmp_path / "my server.py").write_text(SERVER)
    model = save_model(tmp_path / "model", max_position_embeddings=4096)
    opened, examples = player_of(model, {"mcp": shlex.join([sys.executable, str(script)])})
    with opened as player:
        right, wrong, dead, later = (
            player.play([Task(examples[0], 0, 0)], Scripted(call("halve", name=number), "Done."))[0]
            for number in (14, "many", 0, 14)
        )
    assert right.tools[0]["function"]["description"] == "Halves a number."
    assert (right.messages[2]["content"], right.tool_errors, right.finish) == ("7", 0, "stop")
    assert "integer" in wrong.messages[2]["content"] and (wrong.tool_errors, wrong.finish) == (1, "stop")
    assert all("the MCP server did not answer" in each.failure for each in (dead, later))


@pytest.mark.parametrize("command", ["no-such-program", "'unclosed", f"{shlex.quote(sys.executable)} -S -c pass"])
def test_a_server_that_does_not_start_is_named(command, tiny_model):
    with pytest.raises(SapwoodError, match=r"rollout\.mcp: cannot list the tools of"):
        player_of(tiny_model, {"mcp": command})
