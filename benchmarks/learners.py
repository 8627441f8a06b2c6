"""Does each learner learn? By true return, over three seeds.

python -m benchmarks.learners known|precision|transforms|cartpole|pendulum|pixels [FOLDER]
"""

import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import problems
from benchmarks.training import learned_value, learner_for, true_value
from pipeline import driver
from pipeline.algorithms import ALGORITHMS
from pipeline.config import load_config
from pipeline.core import linear
from pipeline.data.launch import Launch
from pipeline.data.spark import spark_session
from pipeline.rollouts import Rollouts
from pipeline.stages.simulate import mean_return

SEEDS, ROOT = range(3), Path(__file__).parents[1]
PENDULUM, REACH, ROLLOUTS = "Pendulum-v1", "benchmarks.reach:Reach-v0", 50
PENDULUM_STEPS = 4000


def show(label, values):
    print(f"{label}: {np.mean(values):.4g} ({', '.join(f'{value:.4g}' for value in values)})", flush=True)


def known(_):
    """3,000 episodes, 64x64 networks, 1,000 steps; otherwise the defaults."""
    for kind, world in {
        "discrete": problems.masked(),
        "parametric": problems.parametric(),
        "continuous": problems.Steering(),
    }.items():
        show(f"{kind} logged", [world.value(world.logging)])
        show(f"{kind} best", [world.value((1.2, 0.1) if kind == "continuous" else world.best())])
        for name, forms in ALGORITHMS.items():
            if any(kind in form.kinds and not form.needs_pictures for form in forms):
                settings = {
                    "hidden": [64, 64],
                    "steps": 1000,
                    "batch_size": 32 if "episodes" in forms[0].batches else 256,
                }
                show(f"{kind} {name}", [learned_value(world, 3000, name, seed, **settings) for seed in SEEDS])


def precision(_):
    """The default 256x256 networks, with hidden layers in float32 and in bfloat16."""
    on_a_plateau = replace(problems.cut_off(), reward=problems.cut_off().reward + 100)
    cases = {
        "sepsis, cql": (problems.sepsis(), 40_000, "cql", {"alpha": 0.2, "steps": 2000, "batch_size": 512}),
        "100 added to each reward, dqn": (on_a_plateau, 3000, "dqn", {}),
        "inventory, iql": (problems.inventory(), 500, "iql", {}),
        "continuous, sac": (problems.Steering(), 3000, "sac", {}),
    }
    for name, (world, episodes, algorithm, more) in cases.items():
        settings, logged = {"steps": 1000, "batch_size": 256} | more, world.value(world.logging)
        for linear.HAS_BFLOAT16 in (False, True):
            gains = [learned_value(world, episodes, algorithm, seed, **settings) - logged for seed in SEEDS]
            show(f"{name}: gain in {'bfloat16' if linear.HAS_BFLOAT16 else 'float32'}", gains)


def transforms(_):
    world, marks = problems.masked(), range(0, 601, 50)
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name in ("beta", "sum", "discount", "normalize", "baseline", "nstep"):
        curves = []
        for seed in SEEDS:
            rows = world.draw(5000, seed)
            layout = world.layout(rows)
            learner, _ = learner_for(
                "policy_gradient",
                rows,
                layout,
                world.gamma,
                steps=marks[-1],
                batch_size=32,
                seed=seed,
                hidden=[64, 64],
                returns=name,
            )
            curves.append([learner.advance(step) or true_value(world, learner.algorithm, layout) for step in marks])
        (line,) = axes.plot(marks, np.mean(curves, 0), label=name)
        axes.fill_between(marks, np.min(curves, 0), np.max(curves, 0), color=line.get_color(), alpha=0.12, linewidth=0)
        show(name, np.array(curves)[:, -1])
    axes.axhline(world.value(world.logging), color="grey", linestyle="--", label="logging policy")
    axes.axhline(world.value(world.best()), color="grey", linestyle=":", label="best policy")
    axes.set(
        xlabel="step", ylabel="true value", title="Return transforms on the demo's logs (mean and range of 3 seeds)"
    )
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs" / "return-transforms.png", dpi=100)


def trained(folder, logs, candidates, seed, **train):
    config = {
        "name": "bench",
        "output": folder / "run",
        "seed": seed,
        "logs": logs,
        "train": {"workers": 0, "candidates": candidates, **train},
    }
    return {policy["name"]: Path(policy["model"]) for policy in driver.run(load_config(config), "train")["policies"]}


def played(simulator, model, seed, episodes=ROLLOUTS):
    rollouts = Rollouts(simulator, model, episodes, 10_000 + seed)
    return mean_return([rollouts.rewards(piece) for piece in rollouts.pieces])["value"]


def collected(simulator, folder, model, episodes, seed=0):
    result = driver.collect(simulator, folder, model, episodes, seed, 0)
    return result["logs"], result["return"]["value"]


def cartpole(folder):
    returns = []
    for seed in SEEDS:
        collected("CartPole-v1", folder / f"logs-{seed}", None, 50, seed)
        overrides = [f"logs.path={folder}/logs-{seed}", f"output={folder}/run", f"seed={seed}"]
        (policy,) = driver.run(load_config(ROOT / "conf" / "cartpole_online.yaml", overrides), "train")["policies"]
        returns.append(played("CartPole-v1", Path(policy["model"]), seed, 100))
    show("online reinforce", returns)


def mixed_pendulum_logs(folder):
    """50 episodes each from a uniform policy, and from SAC trained briefly and for longer on uniform logs."""
    logs, _ = collected(PENDULUM, folder / "uniform", None, 100)
    teachers = trained(
        folder,
        logs,
        [{"name": str(n), "algorithm": "sac", "steps": n, "bandwidth": 0.3, "hidden": [128, 128]} for n in (600, 4000)],
        0,
    )
    parts = [collected(PENDULUM, folder / "mixed", model, 50, 1) for model in (None, *teachers.values())]
    show("logs", [value for _, value in parts])
    return parts[0][0]


def pendulum(folder):
    logs, names = mixed_pendulum_logs(folder), ("bc", "cql", "iql", "crr", "td3_bc", "sac", "td3")
    candidates = [{"name": name, "algorithm": name, "hidden": [128, 128]} for name in names]
    models = [trained(folder, logs, candidates, seed, steps=PENDULUM_STEPS, batch_size=256) for seed in SEEDS]
    for name in names:
        show(name, [played(PENDULUM, models[seed][name], seed) for seed in SEEDS])


def pixels(folder):
    logs, logged = collected(REACH, folder / "logs", None, 1000)
    show("uniform logs", [logged])
    variants = {
        "both": {},
        "no shift": {"shift": 0},
        "no bottleneck": {"bottleneck": False},
        "neither": {"shift": 0, "bottleneck": False},
    }
    candidates = [
        {"name": name, "algorithm": "pisac", "hidden": [64, 64], "gamma": 0.8, **settings}
        for name, settings in variants.items()
    ]
    models = [trained(folder, logs | {"frames": 2}, candidates, seed, steps=800, batch_size=64) for seed in SEEDS]
    for name in variants:
        show(name, [played(REACH, models[seed][name], seed, 200) for seed in SEEDS])


if __name__ == "__main__":
    task = globals()[sys.argv[1]]
    place = Path(sys.argv[2] if sys.argv[2:] else ROOT / "runs" / sys.argv[1]).absolute()
    with nullcontext() if task in (known, precision, transforms) else spark_session(Launch(place / "spark.log")):
        task(place)
