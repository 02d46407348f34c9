import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsafe
from hwsafe.conformance.harness import Guarded, bits, control, on_device, random_values, same_bits

clause = pytest.mark.clause

DTYPES = [
    *(torch.bool, torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.int16),
    *(torch.float32, torch.int32, torch.int64, torch.float64, torch.complex64, torch.complex128),
]
TABLE = torch.tensor([[1.0, 1], [2, 2], [3, 3], [4, 4]])

row_shapes = st.lists(st.sampled_from([0, 1, 2, 3, 8, 33]), max_size=3) | st.tuples(
    st.integers(100, 2100)
)
id_shapes = st.lists(st.integers(0, 5), max_size=3) | st.tuples(st.integers(6, 70))
id_dtypes = st.sampled_from([torch.int32, torch.int64])


@st.composite
def placed(draw, values):
    """`values` on the device: dense, or with its axes reordered and gaps between its elements."""
    if draw(st.booleans()):
        return Guarded(values, offset=draw(st.sampled_from([0, 0, 1, 3])))
    strides, step = [0] * values.ndim, 1
    for axis in draw(st.permutations(range(values.ndim))):
        strides[axis] = step = step * draw(st.sampled_from([1, 1, 2]))
        step = step * max(values.shape[axis], 1) + draw(st.sampled_from([0, 0, 1]))
    return Guarded(values, strides, draw(st.integers(0, 3)))


@st.composite
def integers_near(draw, shape, low, high):
    dtype = draw(id_dtypes)
    limits = torch.iinfo(dtype)
    wild = [
        limits.min,
        limits.max,
        limits.min + 1,
        *([2**32, 2**32 + 1, -(2**32)] if limits.bits == 64 else []),
    ]
    one = st.integers(low, high) | st.integers(low, high) | st.sampled_from(wild)
    count = math.prod(shape)
    return torch.tensor(draw(st.lists(one, min_size=count, max_size=count)), dtype=dtype).view(
        shape
    )


@st.composite
def tables(draw):
    return random_values(
        [draw(st.integers(0, 9)), *draw(row_shapes)], draw(st.sampled_from(DTYPES))
    )


def stacked(rows, shape, like):
    result = torch.empty((len(rows), *like.shape[1:]), dtype=like.dtype)
    for index, row in enumerate(rows):
        result[index] = row
    return result.view((*shape, *like.shape[1:]))


def gathered(table, ids, ranges=None, fill=0):
    """The reference, one id at a time. Also gives the number of bad ids."""
    rows_of = {i: row + i - first for first, end, row in ranges or [] for i in range(first, end)}
    rows_of = dict(enumerate(range(len(table)))) if ranges is None else rows_of
    blank, flat = torch.tensor(fill, dtype=table.dtype), ids.flatten().tolist()
    rows = [table[rows_of[i]] if i in rows_of else blank for i in flat]
    return stacked(rows, ids.shape, table), sum(i not in rows_of for i in flat)


def check_gather(data, table, ids, **options):
    wanted, bad = gathered(table, ids, **options)
    inputs = data.draw(placed(table)), data.draw(placed(ids))
    out = data.draw(st.none() | placed(random_values(wanted.shape, table.dtype)))
    misses = Guarded(torch.tensor([10]))
    result = hwsafe.masked_gather(
        *(one.tensor for one in inputs), out=out and out.tensor, misses=misses.tensor, **options
    )
    assert result.is_contiguous() if out is None else result is out.tensor
    assert same_bits(result if out is None else out.read(), wanted)
    assert misses.read().item() == 10 + bad
    assert all(one.unchanged() for one in inputs)


@clause("gather.rows")
@settings(max_examples=300)
@given(data=st.data(), table=tables(), shape=id_shapes, fill=st.sampled_from([0, 1]))
def test_gather_agrees_with_the_reference(data, table, shape, fill):
    check_gather(data, table, data.draw(integers_near(shape, -2, len(table) + 1)), fill=fill)


@clause("gather.rows")
@pytest.mark.parametrize(
    "row_bytes", [1, 2, 7, 16, 255, 256, 257, 1001, 4098, 4100, 65_535, 65_536]
)
@pytest.mark.parametrize("offset", [0, 1])
def test_large_jobs_at_every_width(row_bytes, offset):
    count = max(3_000_000 // row_bytes, 8) if row_bytes > 16 else 400_000
    table = random_values([37, row_bytes], torch.uint8)
    ids, rows = torch.randint(-3, 40, (count,)), random_values([count, row_bytes], torch.uint8)
    placed_table, out = Guarded(table, offset=offset), Guarded(rows, offset=3 * offset)
    valid = (ids >= 0) & (ids < 37)
    gathered_rows = torch.where(valid[:, None], table[ids.clamp(0, 36)], 9)

    hwsafe.masked_put(placed_table.tensor, on_device(ids), out.tensor)
    last = dict(zip(ids.tolist(), range(count), strict=True))
    written = torch.stack([rows[last[row]] if row in last else table[row] for row in range(37)])
    assert torch.equal(placed_table.read(), written)

    hwsafe.masked_gather(
        Guarded(table, offset=offset).tensor, on_device(ids), fill=9, out=out.tensor
    )
    assert torch.equal(out.read(), gathered_rows)


@clause("gather.bad-ids")
@pytest.mark.parametrize(
    ("ids", "wanted"),
    [([2, -1, 0], [3, 0, 1]), ([-1, 3, 4], [0, 4, 0]), ([1, -1, -1], [2, 0, 0]), ([3, -1], [4, 0])],
    ids=["G1", "G2", "G3", "G4"],
)
def test_placeholder_ids(ids, wanted):
    control(TABLE[[-1]].tolist() != [[0, 0]], "an id of -1 wraps to the last row")
    placed_ids, misses = on_device(ids), on_device([0])
    result = hwsafe.masked_gather(on_device(TABLE), placed_ids, misses=misses)
    assert result.cpu().tolist() == [[value, value] for value in wanted]
    assert placed_ids.cpu().tolist() == ids
    assert misses.cpu().item() == wanted.count(0)


@clause("gather.bad-ids")
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.float32, math.nan),
        (torch.float32, -0.0),
        (torch.bfloat16, -math.inf),
        (torch.float8_e4m3fn, 1.5),
        (torch.int64, 2**62 + 1),
        (torch.int8, -1.0),
        (torch.complex128, 1 - 2j),
    ],
)
def test_fills(dtype, fill):
    result = hwsafe.masked_gather(
        on_device(random_values([2, 5], dtype)), on_device([7]), fill=fill
    )
    assert same_bits(result, torch.tensor([[fill] * 5], dtype=dtype))


@clause("gather.ranges")
@given(data=st.data(), table=tables(), cuts=st.lists(st.integers(-5, 30), max_size=8, unique=True))
def test_any_ranges(data, table, cuts):
    cuts.sort()
    ranges = []
    for first, end in zip(cuts[::2], cuts[1::2], strict=False):
        end = min(end, first + len(table))
        ranges.append((first, end, data.draw(st.integers(0, len(table) - (end - first)))))
    check_gather(data, table, data.draw(integers_near([40], -6, 31)), ranges=ranges[::-1])


@clause("gather.ranges")
def test_the_engines_shards():
    ids = on_device([-1, 63, 64, 99, 100, 131, 132, 139, 140])
    wanted = [[-1, 63, -1, -1, 64, 95, -1, -1, -1], [-1, -1, 0, 35, -1, -1, 64, 71, -1]]
    for rank in range(2):
        shard = hwsafe.vocab_shard(100, rank, 2, added=40)
        rows = hwsafe.masked_gather(
            on_device(torch.arange(shard.num_rows)), ids, ranges=shard.ranges, fill=-1
        )
        assert (shard.num_rows, rows.cpu().tolist()) == (96, wanted[rank])


@clause("put.rows")
@settings(max_examples=200)
@given(data=st.data(), table=tables(), shape=id_shapes)
def test_put_agrees_with_the_reference(data, table, shape):
    ids = data.draw(integers_near(shape, -2, len(table) + 1))
    rows = random_values([*shape, *table.shape[1:]], table.dtype)
    target, *inputs = (data.draw(placed(one)) for one in (table, ids, rows))
    misses = Guarded(torch.tensor(0))
    result = hwsafe.masked_put(target.tensor, *(one.tensor for one in inputs), misses=misses.tensor)

    bad = 0
    for row, values in zip(
        ids.flatten().tolist(), rows.view(ids.numel(), *table.shape[1:]), strict=True
    ):
        if 0 <= row < len(table):
            table[row] = values
        else:
            bad += 1
    assert result is target.tensor
    assert same_bits(target.read(), table)
    assert misses.read().item() == bad
    assert all(one.unchanged() for one in inputs)


@clause("put.rows")
@pytest.mark.parametrize("count", [300, 1024, 1025, 20_000])
def test_duplicates_never_tear_a_row(count):
    ids = torch.randint(0, count // 3, (count,))
    table = on_device(torch.full((count // 3, 300), -1, dtype=torch.int32))
    hwsafe.masked_put(
        table, on_device(ids), on_device(torch.arange(count).int()[:, None].repeat(1, 300))
    )
    last = torch.full((count // 3,), -1).scatter_reduce(0, ids, torch.arange(count), "amax")
    assert (table.cpu() == last[:, None]).all()


@clause("put.bad-ids")
@pytest.mark.parametrize(
    ("slots", "ids"),
    [(8, [2, -1]), (8, [3, -1, 8]), (5, [2, -1]), (8, [0, 1, 2, 3, -1])],
    ids=["G8", "G9", "G10", "G14"],
)
def test_pad_slots_write_nowhere(slots, ids):
    values = torch.arange(5.0, 5 + len(ids))
    control(
        torch.zeros(slots).index_put_((torch.tensor([-1]),), values[0])[-1] != 0, "slot -1 wraps"
    )
    cache = Guarded(torch.zeros(slots))
    hwsafe.masked_put(cache.tensor, on_device(ids), on_device(values))
    assert cache.read().tolist() == [5 + ids.index(s) if s in ids else 0 for s in range(slots)]


def repeated(rows, repeats, size):
    counts = [max(count, 0) for count in repeats.tolist()]
    sources = [row for row, count in enumerate(counts) for _ in range(min(count, size))][:size]
    return torch.tensor(sources + [-1] * (size - len(sources)), dtype=torch.int64), sum(counts)


@clause("repeat.rows")
@settings(max_examples=200)
@given(data=st.data(), rows=tables(), size=st.integers(0, 30))
def test_repeat_agrees_with_the_reference(data, rows, size):
    repeats = data.draw(integers_near([len(rows)], -1, 4))
    sources, total = repeated(rows, repeats, size)
    wanted, _ = gathered(rows, sources)
    inputs = data.draw(placed(rows)), data.draw(placed(repeats))
    out = data.draw(st.none() | placed(random_values(wanted.shape, rows.dtype)))
    misses = Guarded(torch.tensor([0]))
    result = hwsafe.masked_repeat(
        *(one.tensor for one in inputs), size, out=out and out.tensor, misses=misses.tensor
    )
    assert same_bits(result if out is None else out.read(), wanted)
    assert misses.read().item() == abs(min(total, 2**61) - size)
    assert all(one.unchanged() for one in inputs)


@clause("repeat.rows")
@pytest.mark.parametrize("count", [257, 1024, 1025, 300_001])
@pytest.mark.parametrize("surplus", [-100, 100])
def test_long_repeats(count, surplus):
    repeats = torch.randint(-1, 4, (count,), dtype=torch.int32)
    size = int(repeats.clamp(min=0).sum()) + surplus
    misses = on_device([0])
    result = hwsafe.masked_repeat(
        on_device(torch.arange(1, count + 1)), on_device(repeats), size, misses=misses
    )
    assert torch.equal(result.cpu(), repeated(None, repeats, size)[0] + 1)
    assert misses.cpu().item() == 100


@clause("repeat.rows")
@pytest.mark.parametrize(("size", "wanted"), [(5, [10, 10, 20, 0, 0]), (2, [10, 10])])
def test_g6_repeats_that_disagree_with_the_size(size, wanted):
    values, repeats, misses = torch.tensor([10, 20]), torch.tensor([2, 1]), on_device([0])
    with pytest.raises(RuntimeError):
        torch.repeat_interleave(values, repeats, output_size=size)
    result = hwsafe.masked_repeat(on_device(values), on_device(repeats), size, misses=misses)
    assert result.cpu().tolist() == wanted
    assert misses.cpu().item() == abs(size - 3)


@clause("indexing.offsets")
def test_g11_rows_past_four_gibibytes(device):
    pages = torch.tensor([8191, 8192, 16_385], dtype=torch.int32)
    control((pages * 262_144).tolist() != (pages.long() * 262_144).tolist(), "an int32 offset")
    cache = torch.empty(16_386, 262_144, dtype=torch.uint8, device=device)[:, :16]
    for page in (0, 1, 8191, 8192, 16_385):
        cache[page].copy_(torch.full((16,), page % 251, dtype=torch.uint8))
    assert hwsafe.masked_gather(cache, on_device(pages)).cpu()[:, 0].tolist() == [159, 160, 70]
    hwsafe.masked_put(cache, on_device(pages), on_device([[7] * 16] * 3, torch.uint8))
    assert [cache[page].cpu()[0] for page in (0, 1, 8191, 8192, 16_385)] == [0, 1, 7, 7, 7]


@clause("indexing.offsets")
def test_g13_output_rows_past_two_gibibytes(device):
    out = torch.empty(32_769, 65_536, dtype=torch.uint8, device=device)[:, :4]
    table = on_device([[1] * 4, [2] * 4], torch.uint8)
    hwsafe.masked_gather(table, on_device([0] * 32_768 + [1]), out=out)
    assert (out[0].cpu()[0], out[-1].cpu()[0]) == (1, 2)


@clause("indexing.overlap")
def test_inputs_that_overlap_the_output_are_read_first():
    values, reverse = torch.arange(3000), torch.arange(2999, -1, -1)
    table = on_device(values)
    assert torch.equal(hwsafe.masked_gather(table, on_device(reverse), out=table).cpu(), reverse)
    assert torch.equal(hwsafe.masked_gather(on_device(reverse), table, out=table).cpu(), values)
    assert torch.equal(hwsafe.masked_put(table, on_device(reverse), table).cpu(), reverse)
    assert torch.equal(hwsafe.masked_put(table, table, on_device(values * 2)).cpu(), reverse * 2)
    hwsafe.masked_repeat(table, on_device([2] * 3000), 3000, out=table)
    assert torch.equal(table.cpu(), (reverse * 2).repeat_interleave(2)[:3000])


gather, put, repeat = hwsafe.masked_gather, hwsafe.masked_put, hwsafe.masked_repeat


@clause("indexing.errors")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t, i, o: gather([1], i), TypeError, "table must be a torch.Tensor, not list"),
        (lambda t, i, o: gather(t, [1]), TypeError, "ids must be a torch.Tensor, not list"),
        (lambda t, i, o: gather(t[0, 0], i), ValueError, "table is a scalar"),
        (lambda t, i, o: gather(t, t), TypeError, "ids has dtype torch.float32"),
        (lambda t, i, o: gather(t, i.view(torch.int16)), TypeError, "int32 or torch.int64"),
        (
            lambda t, i, o: gather(t, i, out=o[:2]),
            ValueError,
            r"shape \(2, 2\) but must have \(3, 2\)",
        ),
        (lambda t, i, o: gather(t, i, out=o.view(torch.int32)), TypeError, "must match table"),
        (lambda t, i, o: gather(t, i, out=o[:1].expand(3, 2)), ValueError, "share memory"),
        (lambda t, i, o: gather(t, i, out=o, fill="x"), TypeError, "fill must be a number"),
        (lambda t, i, o: gather(t, i, out=o, fill=1e300), ValueError, "cannot hold"),
        (lambda t, i, o: gather(i, i, fill=0.5), ValueError, "cannot hold"),
        (lambda t, i, o: gather(t.view(torch.uint8), i, fill=-1), ValueError, "cannot hold"),
        (lambda t, i, o: gather(t, i, out=o, ranges=[(0, 5, 0)]), ValueError, "table's 4 rows"),
        (lambda t, i, o: gather(t, i, out=o, ranges=[(0, 1, -1)]), ValueError, "table's 4 rows"),
        (lambda t, i, o: gather(t, i, out=o, ranges=[(2, 1, 0)]), ValueError, "ends before"),
        (lambda t, i, o: gather(t, i, ranges=[(0, 2, 0), (1, 3, 2)]), ValueError, "overlap"),
        (lambda t, i, o: gather(t, i, ranges=(0, 2, 0)), ValueError, "first_id, end_id, first_row"),
        (lambda t, i, o: gather(t, i, ranges=[(0, 0, 0)] * 17), ValueError, "the limit is 16"),
        (lambda t, i, o: gather(t, i, out=o, misses=t[0, :1]), TypeError, "must be torch.int64"),
        (lambda t, i, o: gather(t, i, out=o, misses=i), ValueError, "one element"),
        (lambda t, i, o: gather(t, i, out=o, misses=i[:1]), ValueError, "lies within ids"),
        (
            lambda t, i, o: gather(t, torch.empty(3, dtype=i.dtype, device="meta")),
            ValueError,
            "one device",
        ),
        (lambda t, i, o: put(t, i, o[:2]), ValueError, "rows has shape"),
        (lambda t, i, o: put(t, i, o.view(torch.int32)), TypeError, "must match table"),
        (lambda t, i, o: put(t[:1].expand(4, 2), i, o), ValueError, "share memory"),
        (lambda t, i, o: put(t, i, o.detach().requires_grad_()), ValueError, "no_grad"),
        (lambda t, i, o: repeat(t, i, 3, out=o), ValueError, "one count for each row"),
        (lambda t, i, o: repeat(t[:3], i, -1), ValueError, "must not be negative"),
        (lambda t, i, o: repeat(t[:3], i, 2.0), TypeError, "integer"),
    ],
)
def test_a_bad_argument_changes_nothing(call, error, message):
    tensors = Guarded(TABLE), Guarded(torch.tensor([0, 1, 2])), Guarded(torch.rand(3, 2))
    with pytest.raises(error, match=message) as raised:
        call(*(one.tensor for one in tensors))
    assert isinstance(raised.value, hwsafe.Error)
    assert all(one.unchanged() for one in tensors)


@clause("indexing.errors")
@pytest.mark.needs("streams")
def test_tensors_on_two_devices_are_refused():
    for table, ids in ((on_device(TABLE), torch.tensor([0])), (TABLE, on_device([0]))):
        with pytest.raises(hwsafe.ArgumentError, match="move them to one device"):
            gather(table, ids)
    assert bits(gather(TABLE, torch.tensor([-1]))).sum() == 0
