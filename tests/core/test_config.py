import json

import jsonschema
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from support import PLAIN, REPO
from trainrig import ConfigError, Engine
from trainrig._config.record import as_yaml
from trainrig._config.tree import Origin
from trainrig._config.yaml_reader import read_yaml

MODEL = "model: torch.nn:Identity\n"
CLEAN = MODEL + "name: été\nmax_steps: 1000\noptimizer: {name: sgd, args: {lr: 0.001, nesterov: true}}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *more, name="c.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Engine.from_config(name, *more)

    return load


@pytest.fixture
def problems(load):
    def problems(*arguments, **options):
        with pytest.raises(ConfigError) as refusal:
            load(*arguments, **options)
        return refusal.value.problems

    return problems


def meaning(engine):
    stage = engine._plan.stages[0]
    return engine.config["name"], stage.keys.max_steps, stage.optimizer.options


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("0.001", "1e-3").replace("1000", "1_000").replace("true", "yes"),
        CLEAN.replace("1000", "1e3"),
        f"---\n{CLEAN}---\n",
        "x-rate: &rate {lr: 0.001, nesterov: no}\n" + CLEAN.replace("lr: 0.001", "<<: *rate"),
    ],
)
def test_configs_as_people_save_them_read_like_clean_ones(load, saved):
    assert meaning(load(saved, name="un dossier/à lire.YML")) == meaning(load(CLEAN))


def test_toml_and_json_read_like_yaml(load):
    toml = 'model = "torch.nn:Identity"\nname = "été"\nmax_steps = 1_000\n'
    toml += '[optimizer]\nname = "sgd"\nargs = {lr = 1e-3, nesterov = true}\n'
    as_json = json.dumps(YAML(typ="safe").load(CLEAN), indent="\t")
    assert load(toml, name="c.toml").config == load(as_json, name="c.json").config == load(CLEAN).config


def test_every_error_is_reported_at_once_with_its_place_and_a_suggestion(problems):
    text = MODEL + "max_epoch: 3\ndata:\n  batch_size: many\nstages:\n  - {}\n  - schedulers:\n      - name: cosin\n"
    assert problems(text + "optimizer: {name: adamw, args: {lrr: 1}}\n") == [
        "c.yaml:2: max_epoch: unknown key. Did you mean 'max_epochs'?",
        "c.yaml:4: data.batch_size: should be a valid integer. It is 'many'.",
        "c.yaml:8: stages[1].schedulers[0].name: no scheduler is called 'cosin'.\n"
        "Did you mean 'cosine_annealing'? See: engine list-plugins --kind scheduler",
        "c.yaml:9: optimizer.args.lrr: unknown key. Did you mean 'lr'?",
    ]


@pytest.mark.parametrize(
    ("name", "text", "start"),
    [
        ("c.yaml", MODEL + "seed: 1\nseed: 2\n", "c.yaml:3: seed: duplicate key (first on line 2)"),
        ("c.json", '{"seed": 1,\n"data": {},\n"seed": 2}', "c.json:3: seed: duplicate key (first on line 1)"),
        ("c.toml", "seed = 1\nseed = 2\n", "c.toml:2: this is not valid TOML"),
        ("c.yaml", "data:\n\tbatch_size: 1\n", "c.yaml:2: this line has a tab"),
        ("c.yaml", "name:\xa0a\nseed: 1\n", "c.yaml:1: this line has a no-break space"),
        ("c.yaml", b"seed: 1\nname: \xe9\n", "c.yaml:2: this is neither UTF-8"),
        ("c.yaml", "seed: 1\nname: a\x00\n", "c.yaml:2: this is not valid YAML"),
        ("c.yaml", "seed: 1\n---\nseed: 2\n", "c.yaml:2: a second YAML document"),
        ("c.yaml", "model: !!python/object/apply:os.getcwd []\n", "c.yaml:1: model: the tag"),
        ("c.yaml", "a: &a [*a]\n", "c.yaml:1: a[0]: no complete anchor"),
        ("c.yaml", "- 1\n", "c.yaml: a config is a mapping"),
        ("c.yaml", "", "c.yaml: 'model' is required"),
        ("c.ini", "", "c.ini: a config's name ends in"),
        ("c.json", '{"model": "a:b",\n"stages": [{},\n {"sed": 1}]}', "c.json:3: stages[1].sed: unknown key"),
        (
            "c.toml",
            'model = "a:b"\n[[stages]]\n[[stages]]\n[stages.data]\nsed = 1\n',
            "c.toml:5: stages[1].data.sed:",
        ),
        ("c.yaml", "#" * 300_000, "c.yaml: a config may be at most 256 KiB"),
        ("c.yaml", "a: " + "[" * 5000, "c.yaml:1: a config may nest at most 32"),
        ("c.toml", "a = " + "[" * 50_000, "c.toml: this TOML nests too deep"),
        (
            "c.yaml",
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
            "c.yaml:",
        ),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_its_line(problems, name, text, start):
    assert problems(text, name=name)[0].startswith(start)


def test_json_that_nests_too_deep_is_refused(problems):
    """Which limit is met first depends on Python's own parser."""
    [problem] = problems("[" * 50_000 + "]" * 50_000, name="c.json")
    assert problem.startswith("c.json:") and " nest" in problem


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_epochs=true", "should not be true or false"),
        ("max_epochs=0", "greater than 0"),
        ("optimizer={name: sgd, args: {lr: .nan}}", "finite"),
        ("optimizer={name: sgd, lr: 1}", "Arguments go under 'args'"),
        ("optimizer={args: {lr: 1}}", "has no name"),
        ("optimizer=[sgd]", "should be a mapping, or a name"),
        ("callbacks=timer", "should be a valid list"),
        ("callbacks=[csv]", "There is a logger of that name"),
        ("model=Net", "no import path"),
        ("name=../up", "no slash"),
        ("devices=[0, 0]", "distinct indices"),
        ("precision=8", "should be one of"),
        ("accelerator=cude", "Did you mean 'cuda'?"),
        ("trainer.max_epochs=3", "Use the top-level key 'max_epochs'"),
        ("seed_everything=3", "Did you mean 'seed'?"),
        ("stages=[{seed: 1}]", "Move it to the top level"),
        ("stages=[{name: a}, {name: a}]", "two stages are called 'a'"),
        ("stages=[{}, {start_from: best}]", "has no best checkpoint"),
        ("stages=[{optimizer: sgd}, {optimizer: adam, keep_optimizer: yes}]", "another optimizer"),
        ("start_from=last", "has none before it"),
        ("start_from={path: w.pt, strikt: no}", "Did you mean 'strict'?"),
        ("data={module: a:B, train: a:c}", "cannot stand beside data.train"),
        ("data.val_x={name: a:b, arg: {}}", "Did you mean 'args'?"),
        ("data.valid=a:b", "Did you mean 'val'?"),
        ("checkpoint.mode=max", "no effect without"),
        ("schedulers=[{name: polynomial, begin: 5, end: 5}]", "greater than begin"),
        ("model.args.x={class_path: a.B, init_arg: {}}", "Did you mean 'init_args'?"),
        ("name=${env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("plugins=[absent.py]", "there is no file"),
    ],
)
def test_a_bad_setting_names_the_cause(problems, override, message):
    assert message in "\n".join(problems(MODEL, override))


def test_mappings_merge_lists_replace_and_a_new_name_drops_the_old_args(load, tmp_path):
    (tmp_path / "more.toml").write_text('callbacks = ["ema"]\noptimizer.args.momentum = 0.5\n')
    config = load(CLEAN + "callbacks: [timer]\n", "callbacks.ema.args.decay=0.9", "more.toml").config
    assert config["optimizer"]["args"] == {"lr": 0.001, "nesterov": True, "momentum": 0.5}
    assert config["callbacks"] == [{"name": "ema", "args": {"decay": 0.9}}]
    assert load(CLEAN, "optimizer=adam").config["optimizer"] == {"name": "adam"}
    assert load(CLEAN, "optimizer=sgd").config["optimizer"]["args"]["lr"] == 0.001


def test_each_stage_merges_over_the_top_level_and_not_over_the_one_before(load):
    engine = load(CLEAN + "stages: [{optimizer: {args: {lr: 5}}, max_epochs: 2}, {}]\n", "stages[1].accumulate=4")
    found = [(s.optimizer.options.lr, s.keys.max_steps, s.keys.accumulate) for s in engine._plan.stages]
    assert found == [(5, None, 1), (0.001, 1000, 4)]


def test_an_override_that_every_stage_shadows_is_refused(load, problems):
    assert "every stage sets this" in problems(MODEL + "stages: [{max_epochs: 1}]", "max_epochs=5")[0]
    assert load(MODEL + "stages: [{max_epochs: 1}, {}]", "max_epochs=5").config["max_epochs"] == 5


def test_paths_start_at_the_config_that_names_them(load, tmp_path, monkeypatch):
    monkeypatch.setenv("WHERE", "there")
    (tmp_path / "sub/there").mkdir(parents=True)
    for file in ("sub/m.py", "l.py"):
        (tmp_path / file).touch()
    text = "model: {name: m.py:Net, args: {a: '${config_dir}/${env:WHERE}', b: '${other}', c: ./x}}\nwork_dir: out\n"
    config = load(text, "loss=l.py:Loss", name="sub/c.yaml").config
    assert config["model"] == {
        "name": f"{tmp_path}/sub/m.py:Net",
        "args": {"a": f"{tmp_path}/sub/there", "b": "${other}", "c": "./x"},
    }
    assert (config["loss"]["name"], config["work_dir"], config["name"]) == (
        f"{tmp_path}/l.py:Loss",
        f"{tmp_path}/out",
        "c",
    )


def test_numbers_and_flags_written_as_text_are_shown_with_their_types(load):
    written = CLEAN.replace("1000", '"1000"').replace("0.001", "'1e-3'").replace("true", "yes")
    assert load(written).config == load(CLEAN).config


def test_names_stay_text(load):
    config = load(MODEL + "version: 1.10\n", "name=007", "model.args.note=a #1: b").config
    assert (config["name"], config["version"], config["model"]["args"]["note"]) == ("007", "1.10", "a #1: b")


def test_secrets_are_not_shown(load, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    args = "{api_key: hunter2, auth: '${env:MY_TOKEN}', db: 'pg://me:hunter2@localhost', pad_token: x, max_tokens: 5}"
    assert load(MODEL, f"model.args={args}").config["model"]["args"] == {
        "api_key": "${env:API_KEY}",
        "auth": "${env:MY_TOKEN}",
        "db": "${env:DB}",
        "pad_token": "x",
        "max_tokens": 5,
    }


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
TRICKY = st.sampled_from(
    ["1e3", "1_000", "null", "no", "0o7", "0x1F", ".5", "1.", "~", "<<", "2024-01-01", "+1", "1_0.5e1"]
)


@given(st.dictionaries(st.text(min_size=1), st.recursive(SCALARS | TRICKY, st.lists, max_leaves=6), min_size=1))
@example({"<<": []})
def test_the_recorded_config_reads_back_as_it_was(data):
    assert read_yaml(as_yaml(data), Origin("c", REPO)).plain() == data


def test_the_schema_knows_the_installed_components(engine):
    validator = jsonschema.Draft202012Validator(json.loads(engine("config", "--schema").out))
    validator.check_schema(validator.schema)
    for file in REPO.glob("docs/examples/*/*.yaml"):
        validator.validate(YAML(typ="safe").load(file))
    validator.validate(PLAIN | {"sampler": {"name": "balance", "args": {"n_labels": 2}}, "strategy": "auto"})
    for bad in (
        {"max_epoch": 1},
        {"sampler": "balanse"},
        {"callbacks": [{"name": "ema", "args": {"decai": 1}}]},
    ):
        assert not validator.is_valid(PLAIN | bad)


def test_engine_config_prints_the_result_and_what_it_left_unchecked(engine, config_file):
    done = engine("config", config_file, "max_epochs=7")
    assert (done.status, YAML(typ="safe").load(done.out)["max_epochs"]) == (0, 7)
    assert "Not checked" in done.err
    assert "data.train" in done.err


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ('{"model": "a:b",\n // why\n "seed": 1}', 2, "JSON has no comments"),
        ('/* top */\n{"model": "a:b"}', 1, "JSON has no comments"),
        ('{"model": "a:b"}\n# end', 2, "JSON has no comments"),
        ('{"model": "a:b",\n "seed": 1,\n}', 2, "trailing comma"),
        ('{"model": "a:b",\n "freeze": ["a",]}', 2, "trailing comma"),
        ('{"model": "a://b"\n "seed": 1}', 2, "Expecting ',' delimiter"),
    ],
)
def test_bad_json_gets_its_cause(problems, text, line, cause):
    [problem] = problems(text, name="c.json")
    assert problem.startswith(f"c.json:{line}: ")
    assert cause in problem


@pytest.mark.parametrize("url", ["ftp://b/runs", "simplecache::s3://b/runs", "file:///runs"])
def test_a_url_that_no_plugin_takes_is_refused(problems, url):
    assert problems(MODEL + f"work_dir: {url}\n")[0].startswith("c.yaml:2: work_dir: this is a URL")


NESTED_OPTIONS = """
API_VERSION = 1
class Inner(Options):
    size: int = 4
class Outer(Options):
    one: Inner = Inner()
    several: list[Inner] | None = None
    named: dict[str, Inner] = {}
    free: dict = {}
@hookimpl
def trainrig_callbacks():
    return [Component("nested", "a:B", Outer)]
"""


def test_null_among_a_components_arguments_means_the_default(load, problems, install):
    assert load(CLEAN, "optimizer.args.nesterov=null")._plan.stages[0].optimizer.options.nesterov is False
    assert "'gamma' is required" in problems(MODEL, "schedulers=[{name: exponential, args: {gamma: null}}]")[0]
    assert "Did you mean 'lr'?" in problems(CLEAN, "optimizer.args.lrr=null")[0]
    install("nested", NESTED_OPTIONS)
    args = "{one: {size: null}, several: [{size: null}], named: {a: {size: null}}, free: {size: null}}"
    [callback] = load(MODEL, f"callbacks=[{{name: nested, args: {args}}}]")._plan.stages[0].callbacks
    four = {"size": 4}
    assert callback.options.model_dump() == {
        "one": four,
        "several": [four],
        "named": {"a": four},
        "free": {"size": None},
    }


def test_a_number_in_the_place_of_a_text_stays_as_it_was_written(load):
    logger = "loggers: [{name: wandb, args: {project: 2024_01_15}}]\n"
    engine = load(MODEL + logger + "freeze: [0.10, 0.2]\nprecision: 32\n", "stages=[{recompute: [1.10]}]")
    keys = engine._plan.stages[0].keys
    assert (keys.freeze, keys.recompute) == (["0.10", "0.2"], ["1.10"]), "the eleventh layer, and not the second"
    assert engine._plan.loggers[0].options.project == "2024_01_15"
    assert (engine.config["freeze"][0], engine.config["precision"]) == ("0.10", 32)


def test_an_override_reaches_a_key_that_is_a_number(load):
    text = "model: {name: a:B, args: {costs: {0: 1, 1: 2}, names: {'0': a}}}\n"
    config = load(text, "model.args.costs.1=5", "model.args.costs.-100=0", "model.args.names.0=b").config
    assert config["model"]["args"] == {"costs": {0: 1, 1: 5, -100: 0}, "names": {"0": "b"}}


def test_an_override_reaches_an_item_of_a_list_that_a_stage_inherits(load, problems):
    text = MODEL + "loss: {name: a:B, args: {weight: [1, 2]}}\ncallbacks: [{name: a:C, args: {n: [1]}}]\n"
    text += "stages: [{name: head}, {name: all}]\n"
    head, whole = load(text, "stages.all.loss.args.weight.1=9", "stages.all.callbacks.0.args.n.0=3")._plan.stages
    assert [stage.loss.args.plain() for stage in (head, whole)] == [{"weight": [1, 2]}, {"weight": [1, 9]}]
    assert [stage.callbacks[0].args.plain() for stage in (head, whole)] == [{"n": [1]}, {"n": [3]}]
    assert "has no item '2'" in problems(text, "stages.all.loss.args.weight.2=9")[0]


@pytest.mark.parametrize("name", ["run.json", "config.yaml"])
def test_a_file_of_the_users_called_run_json_makes_no_run_folder(load, tmp_path, name):
    text = json.dumps({"model": "net:Net", "x-steps": 7, "max_steps": "${config:x-steps}"})
    (tmp_path / "run.json").write_text(text)
    (tmp_path / "net.py").touch()
    config = load(text, name=name).config
    assert (config["max_steps"], config["python_path"]) == (7, [str(tmp_path)])
