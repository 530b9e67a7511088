import numpy as np

from pr2l.prompts.plots import compute_boxes, parse_room_name, project_to_2d


def test_projection_equals_known_principal_components():
    points, variance_ratios = project_to_2d(np.array([[3.0, 0, 1], [-3, 0, 1], [0, 1, 1], [0, -1, 1]]))
    np.testing.assert_allclose(np.abs(points), [[3, 0], [3, 0], [0, 1], [0, 1]], atol=1e-9)
    np.testing.assert_allclose(variance_ratios, [0.9, 0.1])


def test_box_spans_one_standard_deviation_for_each_frequent_room():
    answers = ["A Bedroom.", "This is a bedroom", "bedroom", "bedroom, or a kitchen", "Kitchen", "No idea"]
    points = np.array([[0, 0], [0, 4], [2, 0], [2, 4], [9, 9], [9, 9]])
    boxes = compute_boxes(points, np.array([parse_room_name(answer) for answer in answers]))
    np.testing.assert_equal(boxes, {"bedroom": ([0, 0], [2, 4])})
