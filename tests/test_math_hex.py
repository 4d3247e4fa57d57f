"""Hexagonal grids: the n-gon article's figures, against plain loops."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch

import math_hex as hexes


@pytest.mark.parametrize("radius", [1, 2, 4, 7])
def test_the_torus_map_numbers_the_cells_and_forgets_the_tiling(radius):
    cells, size = hexes.hexagon(radius), 3 * radius**2 + 3 * radius + 1
    assert sorted(hexes.torus_index(cell, radius) for cell in cells) == list(range(size))
    q, r = radius, radius + 1  # the centre of a neighbouring tile; turn it by 60° six times
    for _ in range(6):
        assert hexes.ring_of((q, r)) == 2 * radius + 1
        assert hexes.torus_index((q, r), radius) == 0
        q, r = -r, q + r


@pytest.mark.parametrize("radius", [1, 4])
def test_products_per_output(radius):
    cells = hexes.hexagon(radius)
    counts = hexes.products_per_output(radius, wrap=False)
    assert counts == Counter((a + c, b + d) for (a, b), (c, d) in product(cells, cells))
    assert (counts[0, 0], counts[2 * radius, 0]) == (len(cells), 1)
    assert hexes.products_per_output(radius, wrap=True) == dict.fromkeys(cells, len(cells))


def test_learning_matches_autograd_on_a_convolution_written_as_loops():
    measured = hexes.learning_speeds(1, wrap=False, seeds=1, steps=5)
    cells, outputs = hexes.hexagon(1), list(measured)
    rng = np.random.default_rng([0, 0])
    factors = torch.tensor(rng.uniform(-1, 1, (2, 7)), requires_grad=True)
    target = torch.tensor(rng.uniform(-1, 1, 19))

    def miss(ab):
        y = dict.fromkeys(outputs, 0)
        for (i, p), (j, q) in product(enumerate(cells), repeat=2):
            y[p[0] + q[0], p[1] + q[1]] += ab[0, i] * ab[1, j]
        return torch.stack(list(y.values())) - target

    speed = torch.autograd.functional.jacobian(miss, factors).square().sum((1, 2))
    first = miss(factors) ** 2
    for _ in range(5):
        factors = (
            factors - 0.1 / 7 * torch.autograd.grad(miss(factors).square().sum() / 2, factors)[0]
        )
    expected = torch.stack([speed, first, first - miss(factors) ** 2], dim=1).detach().numpy()
    np.testing.assert_allclose(list(measured.values()), expected, atol=1e-12)


def test_the_centre_learns_about_30_times_faster_than_the_rim_unless_wrapped():
    learning = hexes.learning_speeds(4, wrap=False, seeds=200)  # 12 are too few for `removed`
    centre = learning[0, 0]
    speed, _, removed = np.mean([v for c, v in learning.items() if hexes.ring_of(c) == 8], axis=0)
    assert (centre.speed, speed) == pytest.approx((41, 2), rel=0.1)
    assert 20 < centre.removed / removed < 40
    wrapped = [value.speed for value in hexes.learning_speeds(4, wrap=True).values()]
    assert wrapped == pytest.approx([wrapped[0]] * 61)


@pytest.mark.parametrize(
    "rings, far, links, layers",
    [((1,), 0, 6.53, 16), ((1, 2), 0, 16.68, 8), ((1, 3), 0, 20.41, 6), ((1,), 3, 9.53, 5)],
)
def test_the_articles_masks(rings, far, links, layers):
    mask = hexes.links(8, rings, far)
    assert round(mask.sum(axis=1).mean(), 2) == links
    assert hexes.layers_to_connect(mask) == layers
    walks = np.linalg.matrix_power(mask.astype(float), layers - 1)
    assert not walks.all() and (walks @ mask).all()


def test_a_mask_without_links_never_connects_and_far_links_are_seeded():
    assert hexes.layers_to_connect(hexes.links(2, rings=())) is None
    assert np.array_equal(hexes.links(4, far=2, seed=1), hexes.links(4, far=2, seed=1))
    assert not np.array_equal(hexes.links(4, far=2, seed=1), hexes.links(4, far=2, seed=2))


def test_attention_reads_exactly_the_linked_cells():
    mask = hexes.attention_mask(3, rings=(1,), far=2)
    q, k = torch.randn(2, 1, 37, 8, generator=torch.Generator().manual_seed(0))
    weights = torch.nn.functional.scaled_dot_product_attention(q, k, torch.eye(37)[None], mask)
    assert np.array_equal(weights[0].numpy() > 0, hexes.links(3, (1,), 2))


@pytest.mark.parametrize(
    "options", [dict(radius=0), dict(radius=10**6), dict(rings=[0]), dict(far=-1), dict(far=31)]
)
def test_bad_masks_are_refused(options):
    with pytest.raises(ValueError):
        hexes.links(**dict(radius=3) | options)


def test_hexagonal_blurs_are_round_to_fourth_order_and_square_ones_to_second():
    hexagonal, square = hexes.BLURS["hexagonal, 7 cells"], hexes.BLURS["square, 5 cells"]
    assert [hexes.moment_ratio(hexagonal, steps) for steps in (1, 2, 3, 10)] == [1] * 4
    assert hexes.moment_ratio(hexagonal, 2, order=6) > 1
    assert hexes.moment_ratio(square, 3, order=2) == 1
    assert [float(round(hexes.moment_ratio(square, n), 3)) for n in (2, 10)] == [1.294, 1.044]


def test_hexagonal_sampling_saves_13_percent():
    assert round(hexes.sampling_saving(), 3) == 0.134
