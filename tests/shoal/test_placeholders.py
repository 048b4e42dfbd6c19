"""Bash is the oracle: each filled command is run, and prints the arguments that it was given."""

import os
import subprocess

import pytest

from shoal import placeholders
from shoal.errors import Invalid
from shoal.service.runtime.node.command import python_arguments
from shoal.service.runtime.node.scripts import UploadedCode
from shoal.spec import JobSpec

AWKWARD = [
    *(
        "two  words",
        "it's",
        '"quoted"',
        "$(touch ran)",
        "`touch ran`",
        "a\nb\n",
        "a\r\nb",
        "*",
        "-x",
        "",
        "~",
    ),
    *("${params.other}", "$HOME", "back\\slash\\", "; touch ran #", "{a,b}", "'\"'\\'", "é ☃", "2", "a=b"),
]
SHOW = "printf '%s\\0'"


def filled(command, env=None, **params):
    spec = JobSpec(command=command, env=env or {}, params=params)
    placeholders.check(spec)
    return placeholders.filled(spec)


def run(commands, folder):
    script = "\n".join(commands).replace("\r\n", "\n")  # As a worker does.
    env = {"PATH": os.environ["PATH"], "HOME": "/home"}
    done = subprocess.run(["bash", "-c", script], cwd=folder, env=env, capture_output=True, check=True)
    return done.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize(
    ("command", "argument"),
    [
        ("SHOW ${params.x}", "@"),
        ("SHOW --x=${params.x}", "--x=@"),
        ('SHOW "a ${params.x} b"', "a @ b"),
        ("SHOW 'a ${params.x} b'", "a @ b"),
        ("SHOW '${params.x}'", "@"),
        ("SHOW $'it\\'s\\t${params.x}\\t'", "it's\t@\t"),
        ('SHOW "it\'s \\"${params.x}"', "it's \"@"),
        ("SHOW $HOME${params.x}${HOME}${params.x}", "/home@/home@"),
        ('SHOW "$HOME${params.x}"', "/home@"),
        ("SHOW ${params.x}>&1", "@"),
        ("SHOW a#${params.x}", "a#@"),
        ("# it's ${params.unknown}\r\ncd . &&\n  SHOW \\\r\n  ${params.x}  # isn't", "@"),
        ("cat >/dev/null <<-'END'\n\tit's \"\n\tEND\nSHOW ${params.x}", "@"),
        ("cat >/dev/null <<< a; n=$(((1 << 2) * (3))); SHOW ${params.x}", "@"),
        ('SHOW "$(printf %s. ${params.x})"', "@."),
        ('SHOW "$(printf ")")${params.x}"', ")@"),
        ('X=${params.x}; (SHOW "$X" | cat)', "@"),
        ("case a in a) SHOW ${params.x};; esac", "@"),
        ("bash -c 'printf \"%s\\0\" ${params.x}'", "@"),
        ("/bin/sh -ec \"cd . && printf '%s' 'a ${params.x}'\"; printf '\\0'", "a @"),
        ('bash -o pipefail -c \'printf "%s\\0" "$1"\' _ ${params.x}', "@"),
    ],
)
def test_a_value_arrives_as_one_unchanged_argument(command, argument, tmp_path):
    (tmp_path / "file").touch()
    commands = [filled(command.replace("SHOW", SHOW), x=value, other=1).command for value in AWKWARD]
    assert run(commands, tmp_path) == [argument.replace("@", value) for value in AWKWARD]
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    "command",
    [
        "SHOW `echo ${params.x}`",
        "SHOW $((${params.x} + (0)))",
        'SHOW "${UNSET:-${params.x}}"',
        'eval "SHOW ${params.x}"',
        'bash -c "cd $PWD; SHOW ${params.x}"',
        "bash <<END\nSHOW ${params.x}\nEND",
        'SHOW "$(case a in a) echo ${params.x};; esac)"',
    ],
)
def test_where_quotes_cannot_protect_a_value_it_must_be_plain(command, tmp_path):
    command = command.replace("SHOW", SHOW)
    assert run([filled(command, x=12).command], tmp_path) == ["12"]
    with pytest.raises(Invalid, match=r"command: \$\{params.x\} stands .* under `env`"):
        filled(command, x="a b")


def test_values_other_than_text_are_written_as_json(tmp_path):
    params = {"lr": 1e-5, "n": 3, "one": 1.0, "on": True, "no": None, "net": {"w": [8, 16], "a.b": "é"}}
    names = [
        "lr",
        "n",
        "one",
        "on",
        "no",
        "net",
        "net.w",
        "net.w[1]",
        "net.a.b",
        "no:-x y",
        "net.z:-0",
        "n:-0",
    ]
    written = [
        "1e-05",
        "3",
        "1.0",
        "true",
        "null",
        '{"w":[8,16],"a.b":"é"}',
        "[8,16]",
        "16",
        "é",
        "x y",
        "0",
        "3",
    ]
    words = [f"${{params.{name}}}" for name in names]
    spec = filled(" ".join([SHOW, *words]), {f"V{n}": word for n, word in enumerate(words)}, **params)
    assert run([spec.command], tmp_path) == list(spec.env.values()) == written


def test_a_variable_gets_the_value_without_quotes():
    for value in AWKWARD:
        assert filled("true", {"X": "'${params.x}' ${HOME}"}, x=value).env == {"X": f"'{value}' ${{HOME}}"}


def test_an_escaped_placeholder_is_text(tmp_path):
    spec = filled(SHOW + " $${params.x} '$${params.x}' \\${params.x}", {"X": "$${params.x}"})
    assert [*run([spec.command], tmp_path), spec.env["X"]] == ["${params.x}"] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("${params.learning-rate}", r"has no value; did you mean params.learning_rate\?"),
        ("'run=${params.of_hydra}'", r"as for Hydra, begin it with \$\$"),
        ("${params.net.dept}", "did you mean params.net.depth"),
        ("${params.zzz}", "set it under `params`, which has params.learning_rate, params.net"),
        ("${params.net.depth", r"should be \$\{params.NAME\}"),
        ("${params.a:-$HOME}", r"should be \$\{params.NAME\}"),
        ("${params.big}" * 2000, "longer than 100,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_placeholder_that_cannot_be_filled_is_refused(text, message):
    params = {"learning_rate": 1, "net": {"depth": 2}, "big": "x" * 50_000}
    with pytest.raises(Invalid, match=f"^command: .*{message}"):
        filled(f"echo {text}", **params)
    with pytest.raises(Invalid, match=f"^env.X: .*{message}"):
        filled("true", {"X": text}, **params)


def test_endless_nesting_is_refused():
    with pytest.raises(Invalid, match="nests more than"):
        filled("echo " + "$(" * 5000 + "${params.x}", x=1)


def test_a_spec_that_was_stored_before_there_were_placeholders_runs_as_it_did():
    spec = JobSpec(command="echo '${params.x}'")
    assert placeholders.filled(spec) == spec


def test_a_worker_still_forks_a_filled_command_and_finds_its_scripts(tmp_path):
    (tmp_path / "train_cnn.py").touch()
    spec = filled(
        "python train_${params.net}.py --lr=${params.lr} ${params.tag}", net="cnn", lr=0.1, tag="a b"
    )
    assert python_arguments(spec.command) == ["train_cnn.py", "--lr=0.1", "a b"]
    scripts = UploadedCode(tmp_path).scripts(spec.command, through_python=True)
    assert [script.path for script in scripts] == [None, tmp_path / "train_cnn.py"]
