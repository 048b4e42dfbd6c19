import re
import sys

from shoal.service.runtime.node import pip_output

CHATTER = (
    "Requirement already satisfied: torch in /node\nCollecting krill\n  Downloading krill-1.0.whl (9 kB)\n"
)
CONFLICT = "whale 2.0 requires krill>1, but you have krill 1.0 which is incompatible."


def run_printing(text, status=0):
    return pip_output.run_quietly(
        [sys.executable, "-S", "-c", f"print({text!r}); raise SystemExit({status})"]
    )


def test_a_success_leaves_what_was_installed_and_any_conflict(capfd):
    assert run_printing(f"{CHATTER}{CONFLICT}\nSuccessfully installed krill-1.0") == 0
    warning, outcome = capfd.readouterr().out.splitlines()
    assert warning == f"[shoal] pip warns: {CONFLICT}"
    assert re.fullmatch(r"\[shoal\] Successfully installed krill-1\.0 \(\d+ s\)\.", outcome)


def test_a_failure_leaves_all_but_the_packages_that_were_there(capfd):
    assert run_printing(f"{CHATTER}ERROR: no plankton", status=3) == 3
    assert capfd.readouterr().out.splitlines() == [*CHATTER.splitlines()[1:], "ERROR: no plankton"]


def test_a_long_install_shows_the_last_whole_line_that_pip_printed(tmp_path, monkeypatch):
    shown, seen = [], tmp_path / "seen"

    def show(text):
        shown.append(text)
        if "Building" in text:
            seen.touch()

    monkeypatch.setattr(pip_output, "SIGN_OF_LIFE_S", 0.01)
    monkeypatch.setattr(pip_output, "_print", show)
    pip = 'printf "  Building krill\\nhalf a secr"; until [ -e "$0" ]; do sleep 0.01; done'
    assert pip_output.run_quietly(["sh", "-c", pip, str(seen)]) == 0
    assert re.fullmatch(r"\[shoal\] Still installing after \d+ s: Building krill", shown[-2])
    assert "The node has all the requirements already" in shown[-1]
