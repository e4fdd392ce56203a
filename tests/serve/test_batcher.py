from trtforge.serve.batcher import MOST_SHORT, Batcher


def test_a_lone_window_of_another_kind_keeps_its_turn_among_full_batches():
    batcher, things = Batcher(4, 60, most_behind=8), list(range(4 * MOST_SHORT + 13))
    odd = 4 * MOST_SHORT
    batcher.expect(len(things) + 1)
    for thing in things:
        batcher.put([("png" if thing == odd else "jpeg", thing, True)], 1)
    taken = [batcher.take() for _ in range(MOST_SHORT + 2)]
    assert taken[MOST_SHORT:] == [[odd], things[odd + 1 : odd + 5]]


def test_callers_share_a_batch_and_a_lone_caller_does_not_wait():
    batcher = Batcher(size=3, wait_s=3600, most_behind=99)

    def send(kind, thing):
        assert batcher.expect(1)
        batcher.put([(kind, thing, False)], 1)

    send("a", 0)
    assert batcher.take() == [0]
    for kind, thing in zip("abaa", (1, 2, 3, 4), strict=True):
        send(kind, thing)
    assert batcher.take() == [1, 3, 4]
    batcher.finish()
    batcher.finish()
    batcher.close()
    assert (batcher.take(), batcher.take(), batcher.expect(1)) == ([2], None, False)


def test_a_short_batch_leaves_when_its_wait_is_over():
    batcher = Batcher(size=3, wait_s=0.01, most_behind=99)
    batcher.expect(2)
    batcher.put([("a", 0, False)], 1)
    assert batcher.take() == [0]
