import numpy as np

from pr2l.envs.alfred.household import View, find_masked_object


def test_mask_selects_interactable_object_with_highest_iou():
    instances = np.array([[0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 2]])
    view = View(rgb=None, depth=None, instances=instances, classes=[], ids=["table", "cup", None])
    columns = np.arange(11)[None]
    assert find_masked_object(view, columns >= 7) == "cup"
    assert find_masked_object(view, (columns >= 6) & (columns <= 8)) == "cup"
    assert find_masked_object(view, columns <= 8) == "table"
    assert find_masked_object(view, columns >= 9) is None
