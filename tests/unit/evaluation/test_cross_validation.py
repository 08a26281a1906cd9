"""Cross-validation folds, and the groups that are held out together."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from edgeadapt.evaluation.cross_validation import assign_folds, create_holdout_groups


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=60))
def test_folds_keep_scenes_whole_and_new_classes_in_training(samples):
    targets, scenes_within_class = torch.tensor(samples).T
    scene_ids = targets * 6 + scenes_within_class
    group_ids = create_holdout_groups(targets, scene_ids, source_class_count=2)
    is_held_out = group_ids >= 0
    assert is_held_out.equal((targets < 2) | (targets.bincount()[targets] > 1))
    targets, scene_ids = targets[is_held_out], scene_ids[is_held_out]
    fold_ids = assign_folds(targets, group_ids[is_held_out], 3)
    for target, scene_id, fold_id in zip(targets, scene_ids, fold_ids, strict=True):
        is_training = fold_ids != fold_id
        assert target < 2 or target in targets[is_training]
        is_only_new_scene = target >= 2 and len(scene_ids[targets == target].unique()) == 1
        assert is_only_new_scene or scene_id not in scene_ids[is_training]
