"""Reranking of candidates by a reader's answers."""

import numpy as np

from napari_cellclass.classification.reranking import rerank_cells


def test_rejections_move_similar_cells_below_the_true_ones():
    rng = np.random.default_rng(0)
    is_true = np.arange(400) % 4 == 0
    features = rng.normal(size=(400, 10))
    features[:, 0] += 3 * is_true
    probabilities, is_answered = rng.uniform(0.7, 0.9, 400), np.arange(400) < 48
    ranks = rerank_cells(probabilities, features, is_answered, is_true & is_answered)
    assert is_true[48:][np.argsort(-ranks[48:])[:32]].mean() > 0.8


def test_ranking_without_answers_is_the_models():
    probabilities, is_answered = np.array([0.2, 0.9, 0.5]), np.zeros(3, bool)
    ranks = rerank_cells(probabilities, np.eye(3), is_answered, is_answered)
    assert np.argsort(ranks).tolist() == [0, 2, 1]
