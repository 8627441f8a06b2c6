import numpy as np
import pytest
import torch
from scipy import stats

from pipeline.core.feature_fit import base_type, fit_feature
from pipeline.core.features import ActionScaler, Normalizer
from pipeline.schema import Feature
from tests.support import case, close, floats


def test_base_types():
    given, expected = case("base_feature_types")
    assert [base_type(np.array(values, float)) or "numeric" for values in given["features"]] == expected["types"]


@pytest.mark.parametrize("name", ["enum_with_missing", "quantile_on_boundaries", "scalar_transforms"])
def test_transforms(name):
    given, expected = case(name)
    features = [
        Feature(
            i,
            values=tuple(map(float, f.get("values", f.get("boundaries", ())))),
            **{k: v for k, v in f.items() if k not in ("x", "values", "boundaries")},
        )
        for i, f in enumerate(given["features"])
    ]
    close(Normalizer(features)(floats([f["x"] for f in given["features"]]).T), expected["matrix"])


def test_a_small_scale_feature_is_scaled_by_its_real_spread():
    given, expected = case("small_scale_feature")
    feature = fit_feature(0, np.array(given["fit_values"]), "continuous")
    close([feature.mean, feature.std], [expected["mean"], expected["std"]])
    close(Normalizer([feature])(floats([given["x"]]))[0], expected["output"])


def test_action_scaling():
    given, expected = case("action_scaling")
    scaler = ActionScaler([given["low"]], [given["high"]])
    scaled = scaler(floats(given["action"])[:, None])
    close(scaled[:, 0], expected["scaled"], rtol=0, atol=1e-7)
    close(scaler.restore(scaled)[:, 0], expected["restored"])
    close(given["density"] * scaler.density_factor, expected["scaled_density"], rtol=1e-9, atol=0)


def test_the_distribution_picks_the_numeric_type():
    random = np.random.default_rng(0)
    normal, skewed = random.normal(5, 2, 10_000), random.lognormal(0, 1, 10_000)
    assert fit_feature(0, normal).type == "continuous"
    assert fit_feature(0, random.standard_cauchy(10_000)).type == "quantile"
    feature = fit_feature(0, skewed)
    assert feature.type == "boxcox"
    close(feature.power, stats.boxcox_normmax(np.maximum(skewed - skewed.min(), 1e-4), method="mle"), atol=1e-4)
    output = Normalizer([feature])(floats(skewed)[:, None])
    close([output.mean(), output.std()], [0, 1], atol=1e-3)
    # With the others switched off, the moments are those of the raw values.
    close(fit_feature(0, skewed, boxcox=False, quantile=False).mean, skewed.mean())


def test_boxcox_at_power_zero_is_the_log():
    close(Normalizer([Feature(0, "boxcox", power=0.0)])(floats([[np.e]])), [[1]])


def test_presence_tells_missing_from_zero():
    output = Normalizer([Feature(0, "continuous", presence=True)])(floats([[0], [None]]))
    assert torch.equal(output, floats([[0, 1], [0, 0]]))
