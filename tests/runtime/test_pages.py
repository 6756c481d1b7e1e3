"""The allocator, on the host alone."""

import numpy as np

from specdec.runtime.pages import Pages
from specdec.runtime.sizing import Memory


def pool(pages=8, prefixes=8, prefix_bytes=None, rewinds=True, public=()):
    sizes = dict(
        budget=0, page_bytes=100, snapshot_bytes=1, scopes=0, row_bytes=0, longest=0, pools={}
    )
    memory = Memory(pages=pages, prefixes=prefixes, rewinds=rewinds, has_reports=False, **sizes)
    return Pages(memory, prefix_bytes, public)


def cache(pages, text, scope=None):
    held = pages.hold([], -(-len(text) // 32))
    pages.add(scope, text, held, (None, None))
    pages.release(held)
    return held


def test_nobody_can_confirm_a_text_token_by_token():
    pages, secret = pool(), list(range(80))
    cache(pages, secret, "owner")
    found = {pages.find("owner", [*secret[:known], -1, -1])[1] for known in range(81)}
    assert found == {0, 32, 64, 80}
    assert pages.find("other", [*secret, 1]) == (None, 0)


def test_the_start_of_the_chat_template_is_no_secret():
    pages, secret = pool(public=range(20)), list(range(50))
    cache(pages, secret)
    assert {pages.find(None, [*secret[:known], -1, -1])[1] for known in range(20, 50)} == {20, 32}


def test_a_state_that_cannot_be_rewound_is_reused_whole_or_not_at_all():
    pages, text = pool(rewinds=False), list(range(80))
    cache(pages, text)
    assert [pages.find(None, [*text[:known], -1])[1] for known in (79, 80)] == [0, 80]


def test_the_least_recently_used_prefix_gives_way_and_a_refusal_evicts_none():
    pages = pool(pages=4)
    for token in range(3):
        cache(pages, [token] * 20)
    pages.touch(pages.find(None, [0] * 30)[0])
    assert pages.hold([], 5) is None and len(pages.prefixes) == 3
    assert sorted(pages.hold([], 2)) == [2, 4]
    assert [pages.find(None, [token] * 30)[1] for token in range(3)] == [20, 0, 20]


def test_prefixes_keep_to_their_limits():
    for pages in (pool(prefixes=2), pool(prefix_bytes=250)):
        for token in (0, 1, 1, 2):
            cache(pages, [token] * 20)
        assert [prefix.tokens[0] for prefix in pages.prefixes] == [1, 2]


def test_no_page_has_two_writers_and_none_is_lost():
    rng, pages, rows = np.random.default_rng(0), pool(pages=12, prefixes=5), []
    for _ in range(2000):
        if rows and rng.random() < 0.5:
            held = rows.pop(rng.integers(len(rows)))
            pages.add(None, rng.integers(0, 99, 32 * len(held)), held, (None, None))
            pages.release(held)
            continue
        shared = pages.prefixes[-1].pages[: rng.integers(3)] if pages.prefixes else []
        if held := pages.hold(shared, int(rng.integers(1, 4))):
            others = {page for each in (*rows, *(x.pages for x in pages.prefixes)) for page in each}
            assert len(set(held)) == len(held) and not others & set(held[len(shared) :])
            assert 1 <= min(held) <= max(held) <= 12
            rows.append(held)
        assert pages.spare == 12 - len({page for each in rows for page in each})
