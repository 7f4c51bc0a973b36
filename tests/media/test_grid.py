"""Images of any shape get the grid and the pixels that transformers' processor gives them."""

import numpy as np
import pytest
import transformers
from PIL import Image

from nspeed.errors import InputError, OptionError
from nspeed.media.processors import grid
from nspeed.media.settings import MediaSettings
from support.models.vision import picture

COLORS = {"resample": 3, "rescale": 1 / 255, "mean": [0.5, 0.4, 0.6], "std": [0.5, 0.3, 0.4]}
PUBLISHED = COLORS | {"size": 768, "patch": 16, "merge": 2, "frames": 2, "deepstack": 0}
PUBLISHED |= {"min_pixels": 256**2, "max_pixels": 4096**2}


def prepared(image, changes=None, **options):
    return grid.prepare([image], MediaSettings("image", PUBLISHED | (changes or {})), options)[0]


def features_of(one):
    """What reaches the tower, if its table of positions has no columns but one."""
    seen = {}

    def run(name, features, coordinates=None):
        seen[name] = features
        return np.zeros((len(features), 1), np.float32)

    one.rows(run)
    return seen["image"][:, :-1]


def test_the_pixels_are_those_of_transformers():
    random = np.random.default_rng(0)
    for seed in range(60):
        patch, merge, frames = (int(value) for value in random.integers(1, [6, 4, 4]))
        least, most = sorted(int(value) for value in random.integers(1, 3000, 2))
        image = picture(seed, *(int(2**power) for power in random.uniform(0, 7.5, 2)))
        theirs = transformers.Qwen2VLImageProcessorPil(
            size={"shortest_edge": least, "longest_edge": most},
            patch_size=patch,
            merge_size=merge,
            temporal_patch_size=frames,
            image_mean=COLORS["mean"],
            image_std=COLORS["std"],
        )(image)
        changes = {"size": patch, "patch": patch, "merge": merge, "frames": frames}
        ours = prepared(image, changes | {"min_pixels": least, "max_pixels": most})
        _, rows, columns = theirs["image_grid_thw"][0] // merge
        assert (ours.count, ours.columns) == (rows * columns, columns)
        np.testing.assert_array_equal(features_of(ours), theirs["pixel_values"])


def test_a_phones_photo_has_a_budget_that_the_user_can_move():
    photo = Image.new("RGB", (4032, 3024))
    assert prepared(photo).count == 36 * 27
    assert prepared(photo, image_size=128).count == 4 * 3
    assert prepared(photo, {"max_pixels": 512**2}).count == 18 * 13
    assert prepared(photo, {"max_pixels": 512**2}, image_size=4096).count == 126 * 94
    assert prepared(picture(0, 20, 20), image_size=128).count == 4 * 4


def test_the_same_pixels_in_another_shape_are_another_image():
    assert prepared(Image.new("RGB", (512, 256))).key != prepared(Image.new("RGB", (256, 512))).key


def test_what_is_past_the_limits_is_refused():
    with pytest.raises(OptionError, match="at most 4096"):
        prepared(picture(0), image_size=4097)
    with pytest.raises(InputError, match="long and narrow"):
        prepared(picture(0, 201, 1))
    with pytest.raises(InputError, match="the limit is 65,536"):
        prepared(picture(0), {"min_pixels": 10**9, "max_pixels": 10**9})
