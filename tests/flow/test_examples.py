import numpy as np
import pytest
import torch

from examples import assign_reviewers, balanced_kmeans, word_movers_distance

from .oracle import array, least_cost


def test_word_movers_distances_are_pots(device):
    texts = [torch.randn(words, 5) for words in (3, 8, 1)]
    expected = [
        [least_cost(array(torch.cdist(x, y)), np.ones(len(x)) / len(x), np.ones(len(y))) for y in texts]
        for x in texts
    ]
    found = word_movers_distance.between_all([text.to(device) for text in texts]).cost
    assert array(found) == pytest.approx(np.array(expected), abs=1e-6)


def test_balanced_kmeans_splits_a_large_cluster(device):
    points = torch.cat([torch.randn(60, 2), torch.randn(30, 2) + 50]).to(device)
    labels, _ = balanced_kmeans.kmeans(points, 3, 30)
    assert labels.bincount().tolist() == [30] * 3
    assert len(labels[60:].unique()) == 1


def test_reviewers_keep_their_loads_and_beat_first_come(device):
    affinity, loads = (part.to(device) for part in assign_reviewers.conference(60, 50))
    best, greedy = (
        assign(affinity, loads) for assign in (assign_reviewers.optimal, assign_reviewers.first_come)
    )
    assert (best.flatten().bincount(minlength=50) <= loads).all()
    assert affinity.gather(1, best).sum() > affinity.gather(1, greedy).sum()
