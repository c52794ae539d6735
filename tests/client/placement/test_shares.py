from hypothesis import given
from hypothesis import strategies as st

from simd_client.placement.host_list import Need, Offer, divide, instances_that_fit

GB = 10**9


def test_shares_follow_room():
    assert divide(48, [Offer(10, 99), Offer(20, 99), Offer(30, 99)]) == [8, 16, 24]


def test_what_one_host_cannot_take_goes_to_the_others():
    assert divide(10, [Offer(100, 2), Offer(1, 99), Offer(1, 99)]) == [2, 4, 4]
    assert divide(10, [Offer(100, 2), Offer(1, 7.9)]) is None


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=8), st.integers(1, 100), st.data())
def test_shares_fit_whenever_any_would_although_the_need_is_unknown(rooms, need, data):
    count = data.draw(st.integers(0, min(sum(room // need for room in rooms), 200)))
    shares = divide(count, [Offer(room, count) for room in rooms])
    assert sum(shares) == count
    assert all(share * need <= room for share, room in zip(shares, rooms))


def test_vram_counts_card_by_card_and_not_where_it_is_unknown():
    def status(*cards):
        return {"memory": {"room_bytes": 20 * GB}, "gpus": [{"room_bytes": card} for card in cards]}

    assert instances_that_fit(status(3 * GB, 5 * GB), Need(GB, 2 * GB)) == 3
    assert instances_that_fit(status(3 * GB, None), Need(GB, 2 * GB)) == 20
    assert instances_that_fit(status(), Need(GB, 2 * GB)) == 20
