from pathlib import Path

import pytest

from pipeline.config import load_config
from pipeline.errors import InputError

MINIMAL = "name: x\nlogs: {path: logs.csv, state: s, action: a, reward: r}\n"


@pytest.fixture
def load(tmp_path):
    def run(*overrides, text=MINIMAL):
        (tmp_path / "config.yaml").write_text(text, "utf-8-sig")
        return load_config(tmp_path / "config.yaml", overrides)

    return run


def test_paths_start_at_the_file_and_overrides_are_dotted(load, tmp_path):
    config = load(
        "train.steps=500", "train.candidates=[{name: a, algorithm: dqn}]", "train.candidates.0.learning_rate=1e-4"
    )
    assert (config.output, config.logs.path) == (tmp_path / "runs" / "x", [str(tmp_path / "logs.csv")])
    assert (config.train.steps, config.train.candidates[0].settings.learning_rate) == (500, 1e-4)


@pytest.mark.parametrize("spelled", ["2025-01-30", "20250130", "30/01/2025", "1/30/2025", "30.01.2025", "30 Jan 2025"])
def test_spellings_of_a_date(load, spelled):
    assert str(load(f"date={spelled}").date) == "2025-01-30"


def test_names_that_yaml_would_convert_stay_text(load):
    config = load("evaluate.policies=[{name: off, constant: no}, {name: b, constant: 007}, {name: c, constant: 0}]")
    assert [(p.name, p.constant) for p in config.evaluate.policies] == [("off", "no"), ("b", "007"), ("c", "0")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "train: unknown key 'stpes'. Did you mean 'steps'"),
        ("date=01/02/2025", "its day may come first or second"),
        ("gamma=2", "gamma: Input should be less than or equal to 1, not 2"),
        ("logs={path: a}", "logs.state: is required"),
        ("logs={path: a, state: s, action: a, reward: r, episode: e, order: t}", "say how episodes end"),
        ("train.candidates=[{name: a, algorithm: dqm}]", "Did you mean 'dqn'"),
        ("train.candidates=[{name: a, algorithm: dqn, hiden: [4]}]", "Did you mean 'hidden'"),
        ("train.candidates=[{name: a, algorithm: dqn, target: min}]", "'double', 'max' or 'sarsa'"),
        ("train.candidates=[{name: a, algorithm: dqn, target_rate: 2}]", "target_rate must be in"),
        ("train.candidates=[{name: a, algorithm: bc}, {name: a, algorithm: bc}]", "two candidates"),
        ("evaluate.policies=[{name: a}]", "exactly one of"),
        ("evaluate.horizon=3 fortnights", "not a duration"),
        ("promote.guardrails={lost: {max: 1}}", "'lost' is not in logs.metrics"),
        ("output=a#b", "Petastorm cannot use"),
        ("steps", "must look like"),
    ],
)
def test_a_bad_setting_names_itself(load, override, message):
    with pytest.raises(InputError, match=message):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [(MINIMAL + "name: y", "'name' is given twice"), ("a: [", "not valid YAML"), ("", "must hold settings")],
)
def test_a_bad_file_is_refused(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text=text)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ("pisac", "needs logs.images"),
        ("pisac, augmented_q: true, shift: 0", "augmented_q needs a shift"),
        ("pisac, bottleneck: false, critic_gradient: false", "nothing trains the encoder"),
        ("reinforce", "needs true logs.propensity"),
        ("reinforce, advantage: 'nowhere:f'", "cannot import 'nowhere:f'"),
        ("policy_gradient, critic: null", "baseline needs a critic"),
    ],
)
def test_settings_that_make_no_sense(load, candidate, message):
    with pytest.raises(InputError, match=message):
        load(f"train.candidates=[{{name: a, algorithm: {candidate}}}]")


def test_an_algorithm_that_cannot_fit_the_actions_is_refused_at_once(load):
    with pytest.raises(InputError, match="dqn cannot learn continuous actions"):
        load("logs.action_kind=continuous", "train.candidates=[{name: a, algorithm: dqn}]")


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("conf/*.yaml")), ids=lambda path: path.name)
def test_the_examples_load(path):
    assert load_config(path).output.parent.name == "runs"


def test_a_name_may_have_its_accents_apart():
    logs = {"path": "logs", "state": "s", "action": "a", "reward": "r"}
    assert load_config({"name": "cafe\u0301", "logs": logs}).name == "cafe\u0301"
