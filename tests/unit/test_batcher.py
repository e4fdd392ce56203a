from trtforge.serve.batcher import MOST_SHORT, Batcher


def test_a_lone_window_of_another_kind_keeps_its_turn_among_full_batches():
    batcher, things = Batcher(4, 60, most_behind=8), list(range(4 * MOST_SHORT + 13))
    odd = 4 * MOST_SHORT
    batcher.expect(len(things) + 1)
    for thing in things:
        batcher.put([("png" if thing == odd else "jpeg", thing, True)], 1)
    taken = [batcher.take() for _ in range(MOST_SHORT + 2)]
    assert taken[MOST_SHORT:] == [[odd], things[odd + 1 : odd + 5]]
