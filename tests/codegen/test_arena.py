import itertools

from hypothesis import given
from hypothesis import strategies as st

from sketchfuse.codegen.plan.arena import plan_arena
from sketchfuse.codegen.program import ALIGNMENT, Space
from sketchfuse.codegen.view import Storage


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 9)), max_size=20))
def test_tensors_that_are_alive_together_never_overlap(tensors):
    lives = {Storage(Space.ARENA, size): (min(a, b), max(a, b)) for size, a, b in tensors}
    offsets, total = plan_arena([[storage for storage, ends in lives.items() if time in ends] for time in range(10)])
    assert all(offsets[each] % ALIGNMENT == 0 and offsets[each] + each.bytes <= total for each in lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.bytes <= offsets[b] or offsets[b] + b.bytes <= offsets[a]


def test_a_chain_needs_two_buffers():
    chain = [Storage(Space.ARENA, 640) for _ in range(9)]
    assert plan_arena(list(itertools.pairwise(chain)))[1] == 2 * 640
