import json

import numpy as np
from obp import ope

inputs = dict(np.load("arrays.npz"))
ESTIMATORS = {
    "direct": ope.DirectMethod,
    "ips": ope.InverseProbabilityWeighting,
    "snips": ope.SelfNormalizedInverseProbabilityWeighting,
    "dr": ope.DoublyRobust,
    "wdr": ope.SelfNormalizedDoublyRobust,
}
print(json.dumps({name: float(estimator().estimate_policy_value(**inputs)) for name, estimator in ESTIMATORS.items()}))
