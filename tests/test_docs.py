"""The manual's examples run, and what it points to exists.

A page's `python` blocks are one script, and its `console` blocks one shell session, in an empty
folder. `<!-- $ command -->` is a step that the prose describes. `...` stands for any output.
"""

import doctest
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from reservoir.model.errors import REASONS
from tests.support import free_port, program
from tests.support.server import environment

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
}
NEXT_COMMAND = "\x1e"


def pages_with(language):
    return [page for page, text in PAGES.items() if f"```{language}\n" in text]


def on_port(page, port):
    return re.sub(r"\b847[01]\b", str(port), PAGES[page])


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", on_port(page, free_port()), re.DOTALL)
    command = [sys.executable, "-c", "\n".join(blocks)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("page", pages_with("console"))
def test_the_shell_examples_print_what_they_show(page, tmp_path):
    text = on_port(page, port := free_port())
    blocks = re.findall(r"```console\n(.*?)```|<!-- (\$ .*?) -->", text, re.DOTALL)
    session = "".join(shown or f"{hidden}\n" for shown, hidden in blocks)
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]
    if "openssl" in session:
        program("openssl")

    printed = run_in_one_shell([command for command, _ in steps], port, tmp_path)
    for (command, shown), output in zip(steps, printed, strict=True):
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, output, flags), (command, output)


def run_in_one_shell(commands, port, folder):
    started = f"until {program('curl')} -so /dev/null localhost:{port}; do sleep 0.05; done"
    lines = [
        f"{command[:-1]} --port {port} 2>>log & {started}" if command.endswith("&") else command
        for command in commands
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = environment({"PATH": path, "no_proxy": "localhost", "PYTHONUTF8": "1"})
    with (folder / "printed").open("w") as printed:
        shell = subprocess.Popen(
            ["bash", "-c", f"\nprintf '{NEXT_COMMAND}'\n".join(lines)],
            cwd=folder,
            env=settings,
            stdout=printed,
            stderr=printed,
            process_group=0,
        )
    try:
        shell.wait(60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # with the servers that it started
    return (folder / "printed").read_text().split(NEXT_COMMAND)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)


def test_every_test_that_a_guarantee_cites_exists():
    cited = re.findall(
        r"`([\w/]+/test_\w+\.py)`:\s((?:`\w+`(?:, )?)+)", PAGES["docs/guarantees.md"]
    )
    assert len(cited) == PAGES["docs/guarantees.md"].count(".py`:")
    for file, names in cited:
        for name in re.findall(r"\w+", names):
            assert f"def test_{name}(" in (ROOT / "tests" / file).read_text(), name


def test_every_source_file_that_a_page_or_a_comment_names_exists():
    folders = ("reservoir", "ars_adapter", "tests", "benchmarks", "examples")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    source = {path: path.read_text() for path in files if not path.is_relative_to(ROOT / "tests")}
    missing = [
        f"{where}: {name}"
        for where, text in (PAGES | source).items()
        for name in re.findall(r"[\w/]+\.py\b", text)
        if f"> {name}" not in text  # an example writes it
        and not any(path.match(name.lstrip("/")) for path in files)
    ]
    assert missing == []


def test_every_reason_is_listed():
    assert [reason for reason in REASONS if f"`{reason}`" not in PAGES["docs/http.md"]] == []
