"""The device-independent logic, against a graph of every step and against sets of bytes."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hwsafe.memory import spans
from hwsafe.sanitizer import Site, footprints
from hwsafe.sanitizer.lifetime import Lifetimes
from hwsafe.sanitizer.ordering import HOST, Ordering
from hwsafe.sanitizer.transfers import Transfers

STREAMS = range(3)
streams, small = st.sampled_from(STREAMS), st.integers(0, 2)
orderings = st.one_of(
    st.tuples(st.sampled_from(["record", "wait"]), small, streams),
    st.tuples(st.just("wait"), small, st.just(HOST)),
    st.tuples(st.just("synchronize"), streams),
    st.tuples(st.just("synchronize_all")),
)


def mostly(work, longest):
    """Programs with two steps of `work` to one ordering. With more orderings few would race."""
    step = st.integers(0, 2).flatmap(lambda draw: work if draw < 2 else orderings)
    return st.lists(step, min_size=3, max_size=longest)


class Graph:
    """Each step is a node with edges to those that it follows. Order is found by a search."""

    def __init__(self):
        self.edges, self.last, self.events = [], {}, {}

    def enqueue(self, stream, *others):
        self.edges.append({self.last.get(stream), self.last.get(HOST), *others} - {None})
        self.last[stream] = len(self.edges) - 1
        return self.last[stream]

    def record(self, event, stream):
        self.events[event] = self.enqueue(stream)

    def wait(self, event, stream):
        self.enqueue(stream, self.events.get(event))

    def synchronize(self, stream):
        self.enqueue(HOST, self.last.get(stream))

    def synchronize_all(self):
        self.enqueue(HOST, *self.last.values())

    def precedes(self, node, stream):
        seen, pending = set(), {self.last.get(stream), self.last.get(HOST)} - {None}
        while pending:
            seen |= pending
            pending = {earlier for one in pending for earlier in self.edges[one]} - seen
        return node in seen


def order(step, *models):
    for model in models:
        getattr(model, step[0])(*step[1:])


def line(number):
    return Site("program", number, "")


@settings(max_examples=200)
@given(st.lists(st.tuples(st.just("enqueue"), streams) | orderings, min_size=10, max_size=40))
def test_clocks_agree_with_a_search_of_the_graph(program):
    clocks, graph, work = Ordering(), Graph(), []
    for step in program:
        if step[0] == "enqueue":
            work.append((clocks.enqueue(step[1]), graph.enqueue(step[1])))
        else:
            order(step, clocks, graph)
        for moment, node in work:
            for stream in (*STREAMS, HOST):
                assert clocks.precedes(moment, stream) == graph.precedes(node, stream)


@settings(max_examples=200)
@given(
    mostly(st.tuples(st.sampled_from(["use", "use", "keep"]), streams), 10),
    st.lists(orderings, max_size=2),
    st.booleans(),
)
def test_a_free_is_reported_exactly_if_a_use_can_meet_the_next_owner(alive, freed, reused):
    clocks, graph, found, uses, kept = Ordering(), Graph(), [], {}, set()
    lifetimes = Lifetimes(clocks, found.append)
    life = lifetimes.allocate(0, line(-1))
    for number, step in enumerate(alive):
        if step[0] == "use":
            lifetimes.use(life, step[1], line(number), writes=False)
            uses[step[1]] = (number, graph.enqueue(step[1]))
        elif step[0] == "keep":
            lifetimes.keep(life, step[1])
            kept.add(step[1])
        else:
            order(step, clocks, graph)
    lifetimes.free(life, line(-2))
    # The allocator gives the block out only once the streams that keep it have got this far.
    graph.enqueue(0, *(graph.last.get(stream) for stream in kept))
    after_free = {n for n, node in uses.values() if not graph.precedes(node, 0)}
    for step in freed:
        order(step, clocks, graph)
    if reused:
        lifetimes.use(lifetimes.allocate(0, line(-3)), 0, line(-3), writes=True)
        clocks.synchronize_all()  # Too late.
    lifetimes.finish()
    racing = {n for n, node in uses.values() if n in after_free and not graph.precedes(node, 0)}
    assert {finding.sites["used"].line for finding in found} == racing


class Buffer:
    allocated = None

    def checksum(self, start, end):
        return None


touches = st.tuples(st.just("touch"), st.sampled_from([*STREAMS, HOST]), small, st.booleans())


@settings(max_examples=200)
@given(mostly(touches, 20))
def test_a_pinned_access_is_reported_exactly_if_it_conflicts_with_an_unordered_copy(program):
    clocks, graph, buffer, copies = Ordering(), Graph(), Buffer(), []
    found, conflicts = set(), set()
    transfers = Transfers(clocks, lambda finding: found.add(max(finding.sites.values()).line))
    for number, step in enumerate(program):
        if step[0] != "touch":
            order(step, clocks, graph)
            continue
        _, stream, start, writes = step
        own = {start, start + 1}
        for node, other, wrote in copies:
            if own & other and (writes or wrote) and not graph.precedes(node, stream):
                conflicts.add(number)
        if stream == HOST:
            transfers.access(
                buffer, lambda *ends, own=own: own & {*range(*ends)}, writes, line(number)
            )
        else:
            transfers.copy(buffer, start, start + 2, writes, stream, line(number))
            copies.append((graph.enqueue(stream), own, writes))
    assert found == conflicts
    clocks.synchronize_all()
    assert not transfers.in_flight


def members(rows):
    return {address for start, end in rows.tolist() for address in range(start, end)}


@given(st.sets(st.integers(0, 20)), st.sets(st.integers(0, 20)))
def test_spans_behave_as_sets(first, second):
    a, b = (footprints.union(spans.as_spans([(n, n + 1) for n in s])) for s in (first, second))
    assert members(footprints.union(a, b)) == first | second
    assert members(footprints.intersection(a, b)) == first & second
    assert members(footprints.difference(a, b)) == first - second


@given(st.permutations(range(3)), st.integers(1, 2), small, st.lists(st.integers(0, 1)))
def test_a_footprint_is_the_bytes_that_indexing_reads(axes, step, axis, ids):
    view = torch.arange(120, dtype=torch.int16).view(4, 5, 6).permute(axes)[1:, ::step]
    read = view.index_select(axis, torch.tensor(ids, dtype=torch.int64)).flatten().tolist()
    touched = footprints.footprint(view, {axis: np.array(ids, np.int64)})
    assert members(touched) == {2 * element + byte for element in read for byte in (0, 1)}
