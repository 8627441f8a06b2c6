"""One file per algorithm, each declaring networks, losses, targets and a policy."""

from pipeline.algorithms.base import Algorithm
from pipeline.algorithms.bc import BC
from pipeline.algorithms.dqn import DQN

ALGORITHMS: dict[str, type[Algorithm]] = {"bc": BC, "dqn": DQN}
