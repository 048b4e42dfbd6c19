import codecs
import json
from pathlib import Path

import pytest

from shoal.errors import Invalid, TooLarge
from shoal.spec import JobSpec
from shoal.specfile import read_spec

YAML = """\
name: größe-模型
command: python train.py  # the script
params:
  lr: 1e-3
workers: {min: 2, max: 4}
"""
FIELDS = {
    "name": "größe-模型",
    "command": "python train.py",
    "params": {"lr": 0.001},
    "workers": {"min": 2, "max": 4},
}


def read(text):
    return read_spec(text.encode())


@pytest.mark.parametrize("text", [YAML, json.dumps(FIELDS, indent="\t", ensure_ascii=False)])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_how_a_file_is_saved_changes_nothing(text, encoding, line_end):
    assert read_spec(text.replace("\n", line_end).encode(encoding)) == JobSpec(**FIELDS)


def test_tabs_outside_the_indentation_change_nothing():
    assert read(YAML.replace(": ", ":\t").replace("params:\n", "params:\t\n\t\n")) == JobSpec(**FIELDS)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("1e-3", 0.001),
        ("1E+3", 1000.0),
        ("-.5", -0.5),
        ("1e\N{MINUS SIGN}3", 0.001),
        ("0.1\N{NO-BREAK SPACE}", 0.1),
        ("10_000", 10_000),
        ("010", 10),
        ("0x10", 16),
        ("True", True),
        ("~", None),
        ("no", "no"),
        ("2026-01-02", "2026-01-02"),
        ("12:30", "12:30"),
        ("'1e-3'", "1e-3"),
        ("!!str 5", "5"),
    ],
)
def test_scalars_mean_what_they_look_like(written, meant):
    value = read(f"command: x\nparams:\n  value: {written}").params["value"]
    assert (value, type(value)) == (meant, type(meant))


def test_a_value_with_one_possible_meaning_is_taken_so():
    spec = read("name: 007\ncommand: true\nenv: {CUDA: 11.10}\nelastic: no\nworkers: {min: 2.0}\nparams:\n")
    assert (spec.name, spec.command, spec.env) == ("007", "true", {"CUDA": "11.10"})
    assert (spec.elastic, spec.workers.max, spec.params) == (False, 2, {})
    assert type(read("recipe: image-classification\nparams: {epochs: 1e2}").params["epochs"]) is int


def test_aliases_and_merges_work():
    spec = read("command: x\nparams:\n  a: &base {lr: 1, depth: 2}\n  b: {lr: 3, <<: *base}")
    assert spec.params["b"] == {"lr": 3, "depth": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("comand: x", "comand: unknown field; did you mean 'command'?"),
        ("command: x\nworkers: {maxx: 2}", "workers.maxx: unknown field; did you mean 'max'?"),
        ("command: x\ngpus: 1", "did you mean 'workers.gpus'? In a file, that is `workers: {gpus: 1}`"),
        ("command: x\ncheckpoints.best.mode: max", '`checkpoints: {best: {mode: "max"}}`'),
        ("command: x\nstop: {metric: loss, patients: 2}", "did you mean 'patience'?"),
        ("command: x\nworkers: {min: true}", "workers.min: should be a whole number, not true"),
        ("command: x\nworkers: {min: '2'}", 'workers.min: should be a whole number, not "2"'),
        ("command: x\nworkers: {min: 1.5}", "not 1.5"),
        (
            "command: x\nworkers: {gpus: 1.5}",
            "workers.gpus: a worker has whole GPUs or a part of one, so not 1.5",
        ),
        ("command: x\nworkers: {gpus: 0.001}", "workers.gpus: the least part of a GPU is 0.01"),
        ("command: x\nworkers: {gpus: 1/2}", 'workers.gpus: should be a number, not "1/2"'),
        ("command: x\nworkers: {gpus: 0.5, max: 2}", "a part of a GPU (0.5) has one worker, not 2"),
        ("command: x\nworkers: {gpus: 0.5, sharded: true}", "a part of a GPU (0.5) cannot be sharded"),
        ("command: x\nworkers: {gpus: 0.5}\nfederated: {sites: [a, b]}", "cannot have a part of a GPU"),
        ("command: x\nstop: 4", "stop: should be a mapping, not 4; its fields are metric, mode"),
        *[
            (
                f"command: x\nworkers: {count}",
                "workers: must be a whole number from 1 to 100,000, or a section",
            )
            for count in ("0", "-1", "1.5", "true", "'2'", "1-4", "100001", "1e300")
        ],
        ("command: x\nworkers: 2\nelastic: no\ntorchrun_env: no", "2 workers of a fixed-size job could not"),
        ("command: x\nworkers: {min: 3, max: 2}", "workers: min (3) is above max (2)"),
        ("command: x\npriority: 99999999999999999999", "priority: should be less than or equal to"),
        ("command: x\nenv: {A=B: c}", "'A=B' cannot name a variable"),
        ("command: ' '", "command: must not be blank"),
        ('{"command": 5}', "command: should be text, not 5"),
        ("name: x", "give either a command or a recipe"),
        ("# nothing", "the spec is empty"),
        ("[1]", "the document should be a mapping"),
        ("recipe: image_clasification", "did you mean 'image-classification'?"),
        (
            "recipe: image-classification\nparams: {epoch: 2}",
            "params.epoch: unknown field; did you mean 'epochs'",
        ),
        ("recipe: image-classification\nparams: {lr: fast}", 'params.lr: should be a number, not "fast"'),
        ("command: x\nworkers:\n\tmin: 2", "line 3 is indented with a tab"),
        ("command: x\nparams:\n\xa0\xa0lr: 2", "line 3 has a non-breaking"),
        ("name:\xa0a\ncommand: x", "line 1 has a non-breaking"),
        ("```yaml\ncommand: x", "line 1, '```yaml', is not YAML"),
        ("command: x\nenv: {LR: ${params.lr}}", "line 2 has a placeholder within"),
        ("command: x\nname: a\nname: b", "line 3 gives 'name' a second time"),
        ('{"command": "a", "command": "b"}', "'command' is given twice"),
        ("command: x\nparams: {lr: 0,5}", "line 2 gives '5' no value"),
        ("command: x\nparams: {lr:0.5}", "line 2"),
        ("command: x\nparams: {a: 1\nname: b", "from line 2"),
        ("command: x\n---\ncommand: y", "second document"),
        ("command: !!python/name:os.getcwd", "only plain values"),
        ("command: x\nparams: &p {a: *p}", "*p, which is not defined"),
        ("command: x\nparams: {lr: .nan}", "params.lr is not a finite number"),
        ('{"command": "x", "params": {"lr": 1e999}}', "params.lr is not a finite number"),
        ('{"command": "a\\u0000"}', "command holds the character"),
        ('{"command": "a\\ud800"}', "command holds the character"),
        ("command: x\nname: \x1b", "line 2 holds a control character"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(Invalid) as caught:
        read(text)
    assert message in str(caught.value)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_legacy_encoding_is_named_with_its_line(mark):
    with pytest.raises(Invalid, match="line 2 of the spec is not UTF-8 text"):
        read_spec(mark + "command: x\nñame: größe".encode("cp1252"))


def test_json_that_was_promised_must_be_json():
    with pytest.raises(Invalid, match="line 2, column 1 is not JSON"):
        read_spec(b'{"command": "x"\n"name": "y"}', "json")


def alias_bomb(seed):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 15)]
    return "\n".join([f"a0: &a0 {seed}", *levels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (alias_bomb("[]"), "10,000 values"),
        (alias_bomb("x" * 100_000), "256 kB"),
        ("[" * 100_000, "20 levels"),
        ("a: " + "[" * 100_000, "nest"),
        ("[" * 30 + "]" * 30, "20 levels"),
    ],
    ids=["values", "text", "json", "yaml", "closed"],
)
def test_what_would_explode_is_refused(text, cause):
    with pytest.raises(Invalid, match=cause):
        read(text)


def test_a_large_spec_is_refused():
    with pytest.raises(TooLarge, match="256 kB"):
        read(YAML + "#" * 256_000)


def test_the_manual_describes_every_field():
    manual = (Path(__file__).parents[2] / "docs/reference/spec.md").read_text()
    schema = JobSpec.model_json_schema()
    for model in (schema, *schema["$defs"].values()):
        for field in model.get("properties", ()):
            assert f"| `{field}` |" in manual or f"### `{field}`" in manual


@pytest.mark.parametrize(
    ("field", "written", "meant"),
    [
        ("overlap", "yes", True),
        ("overlap", "auto", "auto"),
        ("fragments", "2.0", 2),
        ("staleness", "1e3", 1000),
        ("staleness", "unbounded", "unbounded"),
    ],
)
def test_a_field_that_may_be_a_word_is_read_like_any_other(field, written, meant):
    spec = read_spec(f"command: train\nsync: {{auto: true, {field}: {written}}}".encode())
    assert getattr(spec.sync, field) == meant


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("staleness: -1", "sync.staleness: should be greater than or equal to 0, not -1"),
        ("staleness: true", "sync.staleness: should be a whole number, not true"),
        ("staleness: never", "sync.staleness: should be a whole number or 'unbounded', not 'never'"),
        ("overlap: 3", "sync.overlap: should be true or false, not 3"),
        ("staleness: 4", "sync: exact training waits for every block, and so has no staleness: raise .*"),
    ],
)
def test_a_field_that_may_be_a_word_gets_one_error(setting, error):
    with pytest.raises(Invalid, match=f"^{error}$"):
        read_spec(f"command: train\nsync: {{{setting}}}".encode())
