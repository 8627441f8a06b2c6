"""One file per algorithm, each declaring networks, losses, targets and a policy."""

from pipeline.algorithms.base import Algorithm
from pipeline.algorithms.bc import BC
from pipeline.algorithms.bcq import BCQ
from pipeline.algorithms.cql import CQL, ContinuousCQL
from pipeline.algorithms.crr import CRR
from pipeline.algorithms.dqn import DQN
from pipeline.algorithms.iql import IQL
from pipeline.algorithms.pessimistic import ContinuousPessimistic, Pessimistic
from pipeline.algorithms.pisac import PISAC
from pipeline.algorithms.policy_gradient import PolicyGradient
from pipeline.algorithms.reinforce import Reinforce
from pipeline.algorithms.sac import SAC
from pipeline.algorithms.td3 import TD3
from pipeline.algorithms.td3_bc import TD3BC

# A name may have a form for each kind of action. Its forms share their settings.
ALGORITHMS: dict[str, tuple[type[Algorithm], ...]] = {
    "bc": (BC,),
    "bcq": (BCQ,),
    "cql": (CQL, ContinuousCQL),
    "crr": (CRR,),
    "dqn": (DQN,),
    "iql": (IQL,),
    "pessimistic": (Pessimistic, ContinuousPessimistic),
    "pisac": (PISAC,),
    "policy_gradient": (PolicyGradient,),
    "reinforce": (Reinforce,),
    "sac": (SAC,),
    "td3": (TD3,),
    "td3_bc": (TD3BC,),
}
