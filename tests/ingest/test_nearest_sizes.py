from trtforge.ingest.nearest_sizes import advice_on_sizes


def test_a_model_that_needs_a_square_is_given_one():
    lines = advice_on_sizes({"height": 200, "width": 300}, lambda height, width: height == width)
    assert lines == [
        'shapes: the model does not run with "height" at 200. Use 300.',
        "It runs at height: 300, width: 300.",
    ]


def test_a_short_axis_is_never_tried_at_the_length_of_a_long_one():
    tried = []
    asked = {"frames": 8, "height": 1024, "width": 1024}
    assert advice_on_sizes(asked, lambda frames, *_: tried.append(frames)) == []
    assert max(tried) < 1024
