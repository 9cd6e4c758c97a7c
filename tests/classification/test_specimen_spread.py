"""The distance of a whole specimen from each class."""

import numpy as np
import pytest
from clouds import make_training_set, simulate_specimens
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis

from napari_cellclass.classification.specimen_spread import SpecimenDistribution


@given(st.integers(0, 99))
def test_fitted_and_held_out_distances_match_scipy_mahalanobis(seed):
    training_set = make_training_set(*simulate_specimens(seed, feature_count=6))
    z = training_set.values.astype(np.float32)
    stratum_ids = training_set.stratum_ids
    distribution, held_out = SpecimenDistribution.fit(training_set, z)
    means = np.array([z[stratum_ids == stratum].mean(axis=0) for stratum in range(12)])
    targets = np.array([training_set.targets[stratum_ids == stratum][0] for stratum in range(12)])
    regulariser = 0.3 * np.cov((z - means[stratum_ids]).T, ddof=0) + 0.1 * np.eye(6)

    def compute_expected(is_included):
        centres = np.array([means[is_included & (targets == k)].mean(axis=0) for k in range(3)])
        between_covariance = np.cov((means - centres[targets])[is_included].T, ddof=3)
        return [
            mahalanobis(means[0], c, np.linalg.inv(between_covariance + regulariser)) / 6**0.5
            for c in centres
        ]

    assert distribution.compute_distances(means[0]) == pytest.approx(
        compute_expected(np.arange(12) >= 0), 1e-3
    )
    assert held_out[0] == pytest.approx(compute_expected(np.arange(12) > 0), 1e-3)
