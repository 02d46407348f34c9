"""Random sequences of calls, against a model that tracks each element's value and fate."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import hwsafe
from hwsafe.conformance.harness import close_regions, filled, on_device, random_values

TAGS = {"weights": "offload", "kv": "discard"}
SCRUBS = {"zero": 0, "poison": -1}
# An element's fate. Any other number is the value that it wakes as.
AS_REGION, KEEP, SCRUB = 100_000, 100_001, 100_002

tags = st.sampled_from(sorted(TAGS))
sizes = st.sampled_from([1, 7, 2048, 32_768, 32_769, 100_000, 700_000])
picks = st.integers(0, 1000)
slices = st.builds(
    slice,
    st.none() | st.integers(0, 40_000),
    st.none() | st.integers(-9, 70_000),
    st.sampled_from([1, 1, 2, 1000]),
)


def contents(size, packs):
    return (
        torch.randn(size).bfloat16().view(torch.int16)
        if packs
        else random_values([size], torch.int16)
    )


class Entry:
    def __init__(self, tag, tensor, values):
        self.tag, self.tensor, self.values = tag, tensor, values
        self.fates = torch.full(values.shape, AS_REGION)
        self.saved = torch.ones(values.shape, dtype=torch.bool)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.regions = {tag: hwsafe.safe_map(tag, on_sleep=how) for tag, how in TAGS.items()}
        self.entries, self.asleep = [], set()

    def teardown(self):
        self.entries.clear()
        close_regions()

    def pick(self, number):
        return self.entries[number % len(self.entries)]

    @rule(
        tag=tags, size=sizes, packs=st.booleans(), how=st.sampled_from(["empty", "with", "adopt"])
    )
    def allocate(self, tag, size, packs, how):
        region, values = self.regions[tag], contents(size, packs)
        if tag in self.asleep:
            with pytest.raises(hwsafe.AsleepError):
                region.empty(size)
            return
        if how == "empty":
            tensor = filled(region, values)
        elif how == "with":
            with region:
                tensor = on_device(values)
        else:
            region.adopt(tensor := on_device(values))
        self.entries.append(Entry(tag, tensor, values))

    @precondition(lambda self: self.entries)
    @rule(number=picks, start=st.integers(0, 50_000), count=sizes, packs=st.booleans())
    def write(self, number, start, count, packs):
        entry = self.pick(number)
        if entry.tag not in self.asleep:
            part = entry.values[start : start + count]
            entry.tensor[start : start + count].copy_(part.copy_(contents(len(part), packs)))

    @precondition(lambda self: self.entries)
    @rule(number=picks)
    def free(self, number):
        self.entries.remove(self.pick(number))

    @precondition(lambda self: self.entries)
    @rule(number=picks, tag=tags)
    def move(self, number, tag):
        entry = self.pick(number)
        if not {entry.tag, tag} & self.asleep:
            self.regions[tag].adopt(entry.tensor)
            entry.tag = tag

    @precondition(lambda self: self.entries)
    @rule(number=picks, part=slices)
    def preserve(self, number, part):
        entry = self.pick(number)
        if entry.tag not in self.asleep:
            hwsafe.preserve(entry.tensor[part])
            entry.fates[part] = KEEP

    @precondition(lambda self: self.entries)
    @rule(number=picks, part=slices, fill=st.none() | st.integers(-300, 300))
    def scrub(self, number, part, fill):
        entry = self.pick(number)
        hwsafe.scrub_on_wake(entry.tensor[part], fill=fill)
        entry.fates[part] = SCRUB if fill is None else fill

    @rule(
        chosen=st.sets(tags),
        on_sleep=st.sampled_from([None, None, "offload", "discard"]),
        backup=st.sampled_from(["pinned", "pinned", "pinned", "pageable", "file"]),
    )
    def sleep(self, chosen, on_sleep, backup):
        with hwsafe.configure(backup=backup, pack=True):
            report = hwsafe.sleep(*chosen, on_sleep=on_sleep)
        assert set(report.tags) == (chosen or set(TAGS)) - self.asleep
        self.asleep.update(report.tags)
        for entry in self.entries:
            if entry.tag in report.tags:
                offloads = (on_sleep or TAGS[entry.tag]) == "offload"
                entry.saved = (entry.fates == KEEP) | ((entry.fates == AS_REGION) & offloads)

    @rule(chosen=st.sets(tags), scrub=st.sampled_from(sorted(SCRUBS)))
    def wake(self, chosen, scrub):
        with hwsafe.configure(scrub=scrub):
            report = hwsafe.wake(*chosen)
        assert set(report.tags) == (chosen or set(TAGS)) & self.asleep
        self.asleep.difference_update(report.tags)
        for entry in self.entries:
            if entry.tag in report.tags:
                entry.values[~entry.saved | (entry.fates == SCRUB)] = SCRUBS[scrub]
                has_fill = entry.fates < AS_REGION
                entry.values[has_fill] = entry.fates[has_fill].short()

    @invariant()
    def agrees(self):
        assert {tag for tag, region in self.regions.items() if region.asleep} == self.asleep
        for entry in self.entries:
            assert hwsafe.region_of(entry.tensor) is self.regions[entry.tag]
            if entry.tag not in self.asleep or entry.saved.all():
                assert torch.equal(self.regions[entry.tag].read(entry.tensor), entry.values)


@pytest.mark.clause("memory.model")
def test_any_sequence_agrees_with_the_model():
    run_state_machine_as_test(Machine, settings=settings(max_examples=60, stateful_step_count=40))
