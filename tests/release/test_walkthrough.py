"""The commands of docs/walkthrough.md as they stand, on the real model, llama.cpp and Ollama."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT, failed_checks, lines_of, report_of
from tests.integration.test_ollama import ollama, server  # noqa: F401


def test_the_walkthrough(llama_cpp_programs, ollama, tmp_path):  # noqa: F811
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.S)
    pipeline, chat, serve, request, in_ollama, breaking = blocks
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}

    def shell(script, expect=0):
        process = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == expect, process.stdout[-3000:] + process.stderr[-3000:]
        print(process.stdout)
        return process.stdout

    shell(pipeline)
    original, tuned, quantised = (
        x["accuracy"] for x in report_of(tmp_path / "runs/home")["metrics"]["artefacts"].values()
    )
    assert original < 0.4 and tuned > 0.7 and quantised >= tuned - 0.05
    assert '"set_timer"' in shell(chat)

    program, *words = shlex.split(serve.replace("8080", "PORT").replace("runs/", f"{tmp_path}/runs/"))
    with server([llama_cpp_programs / program, *words, "-t", 1], tmp_path, "/health") as (post, port):
        shell(request.replace("8080", str(port)))
        row = next(row for row in lines_of(ROOT / "docs/walkthrough/home.jsonl") if "tool_calls" in row["messages"][1])
        reply = post("/v1/chat/completions", messages=row["messages"][:1], tools=row["tools"], temperature=0)
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == row["messages"][1]["tool_calls"][0]["function"]["name"]
    assert report_of(tmp_path / "runs/home/served")["metrics"]["accuracy"] >= quantised - 0.05
    assert ollama[1](f"cd {shlex.quote(str(tmp_path))} && {in_ollama}").strip()

    shell(breaking, expect=3)
    assert "max_drop" in failed_checks(tmp_path / "runs/home/too-small")
