import codecs
import subprocess

import pytest

from shoal.service.runtime.node.scripts import mend_line_ends

FILES = {
    "run.sh": "#!/bin/bash\nset -e\n. ./settings\nsh -e 'sub/next step' \\\n  $SPLIT\nfalse\necho never\n",
    "settings": "SPLIT=tréin\n",
    "sub/next step": 'cd sub\n./show.py "$1" data.csv',
    "sub/show.py": "#!/usr/bin/env python3\nimport sys\nprint(ascii(sys.argv[1:]))\n",
}
SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "a mark": lambda text: text.encode("utf-8-sig"),
    "both": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n").replace("\r", "", 1).encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("command", ["bash run.sh", "./run.sh"])
def test_scripts_that_were_saved_on_windows_run_as_clean_ones(tmp_path, command, saved):
    (tmp_path / "sub").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_bytes(SAVED[saved](text))
        (tmp_path / name).chmod(0o755)
    mend_line_ends(command, tmp_path)
    ran = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (1, "['tr\\xe9in', 'data.csv']\n", "")


def test_data_and_scripts_that_the_command_does_not_name_are_left_as_they_are(tmp_path):
    files = {
        "data.csv": b"a,b\r\n",
        "sample.sh": b"#!/bin/sh\r\n",
        "installer.sh": b"#!/bin/sh\nexit\n\0\r\n",
        "latin.sh": b"echo \xe9\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    mend_line_ends("sh installer.sh; sh latin.sh data.csv", tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("command", "is_script"),
    [
        ("python t.py --root . file", False),
        ("python t.py --kind source file", False),
        ("python t.py \\\n  . file", False),
        ("find . -name file", False),
        (". file", True),
        ("cd . && source file", True),
        ("if true; then . ./file; fi", True),
    ],
)
def test_only_a_command_that_begins_with_a_dot_or_source_reads_a_script(tmp_path, command, is_script):
    (tmp_path / "file").write_bytes(b"a\r\n")
    mend_line_ends(command, tmp_path)
    assert (tmp_path / "file").read_bytes() == (b"a\n" if is_script else b"a\r\n")
