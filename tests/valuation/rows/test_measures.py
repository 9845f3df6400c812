import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize
from vendi_score import vendi

from peer.valuation.rows.directions import real_directions
from peer.valuation.rows.ranking import Ranker


@pytest.mark.filterwarnings("ignore::DeprecationWarning:vendi_score")
@pytest.mark.parametrize("k", [1, 4, 10])
@pytest.mark.parametrize("labelled", [True, False])
def test_each_measure_equals_its_definition_on_the_rows(k, labelled):
    x, y = load_digits(return_X_y=True)
    x = normalize(x)
    own, labels, held = x[:100], y[:100] if labelled else None, x[100:500][y[100:500] < 6]
    directions = real_directions(own, labels, k)
    projected = held @ directions.T
    score = Ranker(own, labels, directions).score(
        projected.mean(axis=0), np.cov(projected.T, bias=True), len(held), (0, 0)
    )

    components = PCA(k, svd_solver="full").fit(own).components_
    ours, theirs = own @ components.T, held @ components.T
    a, b = ours.mean(axis=0), theirs.mean(axis=0)
    spectra = np.array(
        [PCA().fit(rows).singular_values_ ** 2 / len(rows) for rows in (ours, theirs)]
    )
    with_mean = np.linalg.qr(np.vstack([components, own.mean(axis=0)]).T)[0]
    gaussian = stats.multivariate_normal(
        (held @ with_mean).mean(axis=0), np.cov((held @ with_mean).T, bias=True)
    )
    kernel = theirs @ theirs.T
    assert score.measures == pytest.approx(
        {
            "l2": -np.linalg.norm(a - b),
            "cosine": a @ b / np.linalg.norm(a) / np.linalg.norm(b),
            "overlap": stats.gmean(spectra.min(axis=0) / spectra.max(axis=0)),
            "dispersion": stats.gmean(theirs.std(axis=0)),
            "volume": np.log(np.linalg.det(theirs.T @ theirs)),
            "volume_per_row": np.log(np.linalg.det(theirs.T @ theirs / len(held))),
            "vendi": vendi.score_K(kernel * len(kernel) / np.trace(kernel)),
            "coverage": gaussian.logpdf(own @ with_mean).mean(),
        },
        rel=1e-8,
    )
