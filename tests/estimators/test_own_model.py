"""Any scikit-learn classifier as the model."""

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import dimly

from helpers import KINDS, blobs, every_kind, flip, tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
X, TRUTH = blobs()


@parametrize_with_checks([dimly.WeakClassifier(LogisticRegression())])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_with_exact_labels_a_pipeline_is_itself():
    X, truth = blobs(spread=2)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(class_weight={0: 3}))
    np.testing.assert_allclose(
        dimly.WeakClassifier(pipeline).fit(X, truth).predict_proba(X),
        pipeline.fit(X, truth).predict_proba(X),
        atol=1e-8,
    )


@pytest.mark.grid(every=4)
@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_from_every_kind(kind):
    assert dimly.WeakClassifier(LogisticRegression(C=100)).fit(X, every_kind(TRUTH)[kind]).score(X, TRUTH) > 0.85


@pytest.mark.long
def test_a_forest_corrects_labels_that_it_could_memorise():
    (X, truth), rng = blobs(300), np.random.default_rng(0)
    y = dimly.labels(flip(truth, 0.25, rng), noise=0.25)
    model = dimly.WeakClassifier(ExtraTreesClassifier(10)).fit(X, y)
    assert np.mean(model.posterior_.argmax(axis=1) == truth) > 0.95
    np.testing.assert_array_equal(model.posterior_, model.fit(X, y).posterior_)
    noise = rng.normal(size=X.shape)
    assert dimly.diagnose(model.fit(noise, y), noise, y).judgement.status == "bad"


def test_a_pipeline_gets_a_list_of_texts_and_is_diagnosed():
    rows, truth = tickets()
    texts = rows["text"].tolist()
    y = dimly.keywords(texts, {"billing": "refund", "delivery": "courier", "login": "password"}) + dimly.labels(
        np.where(np.arange(150) < 40, truth, None)
    )
    model = dimly.WeakClassifier(make_pipeline(TfidfVectorizer(), LogisticRegression())).fit(texts, y)
    assert model.score(texts, truth) > 0.9 and dimly.diagnose(model, texts, y).accuracy.loc["labels", "accuracy"] > 0.8


def test_refusals_name_the_estimator(tmp_path):
    with pytest.raises(dimly.DimlyError, match=r"KNeighborsClassifier\.fit takes no sample_weight"):
        dimly.WeakClassifier(make_pipeline(StandardScaler(), KNeighborsClassifier())).fit(X, TRUTH)
    with pytest.raises(dimly.DimlyError, match="LinearSVC has no predict_proba"):
        dimly.WeakClassifier(LinearSVC()).fit(X, TRUTH)
    with pytest.raises(dimly.DimlyError, match="joblib"):
        dimly.WeakClassifier(LogisticRegression()).fit(X, TRUTH).save(tmp_path / "model.dimly")
