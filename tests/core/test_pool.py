import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialhead._core.feasibility import why_infeasible
from trialhead._core.pool import Pool, in_rank_order
from trialhead._model.resources import STRATEGIES, Node, Request, Slot, total

bundles = st.fixed_dictionaries(
    {},
    optional={"CPU": st.sampled_from([0.1, 1 / 3, 1.0, 3.0]), "GPU": st.sampled_from([0.3, 0.5, 1.0, 2.0])},
)
requests = st.builds(
    Request, st.lists(bundles, min_size=1, max_size=4).map(tuple), st.sampled_from(STRATEGIES)
)
clusters = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=3).map(
    lambda shapes: [Node(str(i), "host", {"CPU": cpus, "GPU": gpus}) for i, (cpus, gpus) in enumerate(shapes)]
)


@given(clusters, st.lists(requests, max_size=8))
def test_grants_are_whole_follow_their_strategy_and_come_back_exactly(nodes, asked):
    pool, granted = Pool(nodes), []
    for request in asked:
        if slots := pool.place(request):
            assert tuple(slot.resources for slot in slots) == request.bundles
            used = {slot.node for slot in slots}
            assert len(used) == {"STRICT_PACK": 1, "STRICT_SPREAD": len(slots)}.get(
                request.strategy, len(used)
            )
            pool.take(slots)
            granted += slots
        assert not pool.is_overdrawn()
    pool.give_back(granted)
    assert pool.free() == total(node.resources for node in nodes)


@given(clusters, requests)
def test_a_request_is_refused_exactly_when_an_empty_cluster_cannot_hold_it(nodes, request):
    error = why_infeasible(request, nodes, "the setting")
    assert (error is None) == (Pool(nodes).place(request) is not None)
    assert error is None or (error.asked > error.present and "the setting" in str(error))


@pytest.mark.parametrize(("share", "count"), [(0.1, 10), (1 / 3, 3), (0.3, 3)])
def test_fractions_fill_a_cpu_without_rounding_error(share, count):
    pool = Pool([Node("n", "host", {"CPU": 1})])
    assert len(pool.place(Request(({"CPU": share},) * 20, at_least=1))) == count


@given(
    st.lists(st.tuples(st.sampled_from([1, 2]), st.sampled_from("xy"), st.sampled_from("abc")), min_size=1)
)
def test_every_rank_keeps_a_slot_that_was_granted_for_what_it_asked(ranks):
    request = Request(
        tuple({"CPU": cpus} for cpus, _, _ in ranks), labels=tuple({"zone": zone} for _, zone, _ in ranks)
    )
    slots = [Slot(zone + node, {"CPU": cpus}) for cpus, zone, node in ranks]
    ordered = in_rank_order(request, slots)
    assert [(slot.resources["CPU"], slot.node[0]) for slot in ordered] == [rank[:2] for rank in ranks]
    assert sorted(map(id, ordered)) == sorted(map(id, slots))


def test_equal_ranks_on_one_node_are_consecutive():
    slots = [Slot(node, {"CPU": 1}) for node in "baba"]
    elastic = Request(({"CPU": 1},) * 6, at_least=2)
    assert [slot.node for slot in in_rank_order(elastic, slots)] == list("bbaa")
