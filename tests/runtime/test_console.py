"""Lost output is never exit 0, and control characters never reach a terminal or a log."""

import io
import os
import subprocess
import sys

import pytest

from sr_jax.runtime import console

COMMAND = """
import sys
from sr_jax import main
from sr_jax.cli import arguments
from sr_jax.runtime import console

def chatter(parsed):
    with console.progress(9, "work", "step") as bar:
        for line in range(9):
            console.say("x" * 10_000)
            bar.update()
            bar.refresh()
    open(parsed.run, "w").write("done")
    return {}, "result\\n" * 20_000

arguments.COMMANDS["eval"] = arguments.COMMANDS["eval"]._replace(action=chatter)
main.main()
"""


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def run(*words, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, text=True, check=False, timeout=600, **streams)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_pipe_ends_the_command_as_it_ends_other_tools(stream, closed_pipe, tmp_path):
    ended = run("-c", COMMAND, "eval", tmp_path / "mark", **{stream: closed_pipe})
    assert ended.returncode == 141
    assert "Traceback" not in (ended.stderr or "")


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_result_that_cannot_be_written_is_an_error(tmp_path):
    with open("/dev/full", "w") as full:
        ended = run("-c", COMMAND, "eval", tmp_path / "mark", stdout=full)
    assert ended.returncode != 0
    assert "No space left on device" in ended.stderr


def test_control_characters_are_shown_as_text_on_both_streams():
    script = r"""
import sys, warnings
from sr_jax import main
from sr_jax.cli import arguments
from sr_jax.runtime import console

NAME = "猫\x1b[2J\r\x9b\u202e"

def crash(parsed):
    console.warn(NAME)
    warnings.warn(NAME)
    raise KeyError(1) from ValueError(NAME)

def refuse(parsed):
    raise main.UserError(NAME)

actions = {"eval": lambda parsed: ({}, NAME), "attack": refuse, "audit": crash}
for verb, action in actions.items():
    arguments.COMMANDS[verb] = arguments.COMMANDS[verb]._replace(action=action)
main.run(["eval", "run"])
main.run(["attack", "run"])
main.main()
"""
    ended, shown = run("-c", script, "audit", "run"), r"猫\x1b[2J\r\x9b\u202e"
    assert ended.stdout == f"{shown}\n"
    for prefix in ("error", "warning", "UserWarning", "ValueError"):
        assert f"{prefix}: {shown}\n" in ended.stderr


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_has_its_cursor_moved(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with (
        console.progress(2, "outer\x07", "step") as outer,
        console.progress(2, "inner", "step") as inner,
    ):
        for bar in (outer, inner):
            bar.mininterval = bar.delay = 0
            bar.update()
            console.say("between")
    text = stream.getvalue()
    assert ("\r" in text, "\x1b" in text, "\x07" in text) == (is_terminal, is_terminal, False)
    if not is_terminal:
        assert [line.split()[0] for line in text.splitlines()] == [
            r"outer\x07:",
            "between",
            "inner:",
            "between",
        ]
