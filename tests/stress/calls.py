"""The mix of calls, each with its NumPy model. To add one, write a function under ``@mixed``.

It gets a ``steps.Step``. All ranks must draw alike from ``step.random``, and a rank may block only
on what the others do in this step before they block.
"""

import functools
import itertools

import numpy as np

import ucomm
from stress.steps import same
from ucomm.collectives.algorithms import selection

MIX = []
UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "bxor": np.bitwise_xor}


def mixed(weight, on=ucomm.Comm):
    return lambda function: MIX.append((function, weight, on)) or function


@functools.cache
def _mix_for(kind):
    functions, weights, _ = zip(
        *(entry for entry in MIX if issubclass(kind, entry[2])), strict=True
    )
    return functions, list(itertools.accumulate(weights))


def take(step):
    functions, weights = _mix_for(type(step.comm))
    step.random.choices(functions, cum_weights=weights)[0](step)


def cut(array, counts):
    ends = list(itertools.accumulate(counts))
    return [array[end - count : end] for count, end in zip(counts, ends, strict=True)]


def joined(step, parts):
    return np.concatenate(parts) if parts else step.data(0)


# Messages


def shuffled_ring(step):
    order = step.random.sample(range(step.size), step.size)
    place = order.index(step.rank)
    return order[place - 1], order[(place + 1) % step.size]


@mixed(12)
def message(step):
    source, dest, tag, x = step.root(), step.root(), step.tag(), step.data(step.count())
    wrapped = step.chance(0.2)
    if step.rank == source:
        sent = step.input(x)
        step.call("send", {"x": sent, "tag": tag} if wrapped else sent, dest, tag)
    if step.rank != dest:
        return
    pattern = step.own.choice([(source, tag), (source, ucomm.ANY), (ucomm.ANY, tag)])
    if step.own.random() < 0.3:
        status = step.comm.probe(*pattern, block=False) or step.comm.probe(*pattern)
        step.check("probe", (status.source, status.tag), (source, tag))
        step.check("probe", wrapped or status.nbytes == x.nbytes, True)
    if wrapped:
        step.call("recv", *pattern, expect={"x": x, "tag": tag})
    else:
        step.call("recv", *pattern, out=step.out(x), expect=x)


@mixed(8)
def sendrecv(step):
    (source, dest), count = shuffled_ring(step), step.count()
    coming = step.data(count, source)
    x = step.input(step.data(count, step.rank))
    step.call(
        "sendrecv", x, dest=dest, source=source, tag=step.tag(), out=step.out(coming), expect=coming
    )


@mixed(3)
def messages_in_order(step):
    (source, dest), tag, counts = shuffled_ring(step), step.tag(), step.counts(4)
    for index, count in enumerate(counts):
        step.start("send", step.input(step.data(count, step.rank, index)), dest, tag)
    for index, count in enumerate(counts):
        step.call("recv", source, tag, expect=step.data(count, source, index))


@mixed(3)
def messages_from_anyone(step):
    """The barrier keeps later messages away from the wildcards."""
    root, counts = step.root(), step.counts(step.size)
    step.start("send", step.input(step.data(counts[step.rank], step.rank)), root, step.rank)
    unheard, status = set(range(step.size)), ucomm.Status()

    def is_new(x):
        unheard.remove(status.source)
        return status.tag == status.source and same(x, step.data(counts[status.tag], status.tag))

    for _ in range(step.size * (step.rank == root)):
        step.run("recv", status=status, expect=is_new)
    step.run("barrier")


@mixed(1)
def cancelled_receive(step):
    request = step.comm.irecv(step.rank, "never sent")
    step.check("cancel", request.cancel(), True)


# Reductions


def operands(step):
    ops = {"f": ("sum", "min", "max"), "c": ("sum",)}.get(step.dtype[0], tuple(UFUNCS))
    op, count = step.random.choice(ops), step.count()
    count = min(count, 20_000) if step.dtype == "f2" else count  # the model is slow in those
    shape = (count // 3, 3) if step.chance(0.2) else count
    options = {"op": op, "reproducible": step.chance(0.2)}
    fold = functools.partial(functools.reduce, UFUNCS[op])
    return [step.data(shape, rank) for rank in range(step.size)], fold, options


@mixed(12)
def allreduce(step):
    xs, fold, options = operands(step)
    total = fold(xs)
    if step.own.random() < 0.3:
        x = out = step.copy(xs[step.rank])
    else:
        x, out = step.input(xs[step.rank]), step.out(total)
    step.call("allreduce", x, out=out, expect=total, **options)


@mixed(2)
def allreduce_in_a_loop(step):
    """The same arrays again, as in a training loop."""
    count = step.count(4)
    x, out = step.blank(step.data(count)), step.blank(step.data(count))
    for turn in range(4):
        xs = [step.data(count, rank, turn) for rank in range(step.size)]
        x[...] = xs[step.rank]
        step.run("allreduce", x, out=out, expect=functools.reduce(np.add, xs))


@mixed(3)
def allreduce_python_values(step):
    everyone, way = range(step.size), step.random.randrange(3)
    if way == 0:
        step.call(
            "allreduce", step.number + step.rank, expect=sum(step.number + r for r in everyone)
        )
    elif way == 1:
        step.call(
            "allreduce", f"{step.rank},", str.__add__, expect="".join(f"{r}," for r in everyone)
        )
    else:
        counts = dict(enumerate(step.counts(3)))
        x = {key: step.input(step.data(count, step.rank, key)) for key, count in counts.items()}
        total = {
            key: functools.reduce(np.add, [step.data(count, rank, key) for rank in everyone])
            for key, count in counts.items()
        }
        step.call("allreduce", x, expect=total)


@mixed(4)
def reduce(step):
    (xs, fold, options), root = operands(step), step.root()
    total = fold(xs) if step.rank == root else None
    x = step.input(xs[step.rank])
    step.call("reduce", x, root=root, out=step.out(total), expect=total, **options)


@mixed(4)
def scan(step):
    (xs, fold, options), name = operands(step), step.random.choice(["scan", "exscan"])
    earlier = xs[: step.rank + (name == "scan")]
    total = fold(earlier) if earlier else None
    step.call(name, step.input(xs[step.rank]), out=step.out(total), expect=total, **options)


@mixed(4)
def reduce_scatter(step):
    xs, fold, options = operands(step)
    counts, shares = None, np.array_split(fold(xs), step.size)
    if step.chance():
        ends = sorted(step.random.randint(0, len(xs[0])) for _ in range(step.size - 1))
        counts = [stop - start for start, stop in itertools.pairwise([0, *ends, len(xs[0])])]
        shares = cut(fold(xs), counts)
    x, share = step.input(xs[step.rank]), shares[step.rank]
    step.call("reduce_scatter", x, counts=counts, out=step.out(share), expect=share, **options)


# Collectives that only move data


@mixed(4)
def barrier(step):
    step.call("barrier")


@mixed(7)
def bcast(step):
    root, x, way = step.root(), step.data(step.count()), step.random.randrange(3)
    if way == 0:
        both = step.copy(x) if step.rank == root else step.blank(x)
        step.call("bcast", both, root, out=both, expect=x)
    elif way == 1:
        step.call("bcast", step.input(x) if step.rank == root else None, root, expect=x)
    else:
        step.call("bcast", [step.rank, step.input(x)], root, expect=[root, x])


@mixed(10)
def gather(step):
    name, root = step.random.choice(["allgather", "gather", "allgatherv", "gatherv"]), step.root()
    even = step.chance()
    counts = [step.count(step.size)] * step.size if even else step.counts(step.size)
    parts = [step.data(count, rank) for rank, count in enumerate(counts)]
    options = {} if name.startswith("all") else {"root": root}
    if name.endswith("v") and step.chance():
        options["recv_counts"] = counts
    if options.get("root", step.rank) != step.rank:
        result = None
    elif name.endswith("v"):
        result = np.concatenate(parts), counts
        options["out"] = step.out(result[0])
    elif even and step.own.random() < 0.5:
        result = np.stack(parts)
        options["out"] = step.blank(result)
    else:
        result = parts
    step.call(name, step.input(parts[step.rank]), expect=result, **options)


@mixed(5)
def scatter(step):
    root, counts = step.root(), step.counts(step.size)
    parts = [step.data(count, rank) for rank, count in enumerate(counts)]
    own, is_root = parts[step.rank], step.rank == root
    if step.chance():
        sent = [step.input(part) for part in parts] if is_root else None
        step.call("scatter", sent, root, out=step.out(own), expect=own)
    else:
        sent = (step.input(np.concatenate(parts)), counts) if is_root else ()
        step.call("scatterv", *sent, root=root, out=step.out(own), expect=own)


def exchange(step, prefix, outgoing, incoming):
    """Parts are None for a missing neighbour."""
    way = step.random.choice(["", "v", "w"])
    name = f"{prefix}alltoall{way}"
    if way == "v":
        counts, recv_counts = (
            [0 if part is None else len(part) for part in parts] for parts in (outgoing, incoming)
        )
        x, result = (
            joined(step, [part for part in parts if part is not None])
            for parts in (outgoing, incoming)
        )
        options = {"recv_counts": recv_counts if step.chance() else None, "out": step.out(result)}
        step.call(name, step.input(x), counts, expect=(result, recv_counts), **options)
        return
    sent = [None if part is None else step.input(part) for part in outgoing]
    views = [[None if part is None else step.blank(part) for part in incoming]] if way else []
    step.call(name, sent, *views, expect=incoming)


@mixed(6)
def alltoall(step):
    counts, size, rank = step.counts(step.size**2), step.size, step.rank
    outgoing = [step.data(counts[rank * size + other], rank, other) for other in range(size)]
    incoming = [step.data(counts[other * size + rank], other, rank) for other in range(size)]
    exchange(step, "", outgoing, incoming)


@mixed(3)
def alltoall_of_one_array(step):
    count, everyone = step.count(step.size), range(step.size)
    x = np.stack([step.data(count, step.rank, other) for other in everyone])
    result = np.stack([step.data(count, other, step.rank) for other in everyone])
    step.call("alltoall", step.input(x), out=step.out(result), expect=result)


@mixed(1)
def set_algorithm(step):
    collective = step.random.choice(sorted(selection.TABLE))
    algorithms = selection.names(collective)  # comm.algorithms() changes during set-up
    step.lane.finish_all()  # a call that has yet to begin would take it on some ranks only
    step.comm.set_algorithm(collective, step.random.choice([None, *algorithms]))


# Topologies

Topology = ucomm.Cart | ucomm.Graph


@mixed(12, on=Topology)
def neighbor_allgather(step):
    counts = step.counts(step.size)
    sources = step.comm.sources
    parts = [None if source is None else step.data(counts[source], source) for source in sources]
    x = step.input(step.data(counts[step.rank], step.rank))
    if step.chance():
        step.call("neighbor_allgather", x, expect=parts)
    else:
        rows = joined(step, [part for part in parts if part is not None])
        lengths = [0 if source is None else counts[source] for source in sources]
        step.call("neighbor_allgatherv", x, out=step.out(rows), expect=(rows, lengths))


@mixed(18, on=Topology)
def neighbor_alltoall(step):
    counts, comm, rank = step.counts(5), step.comm, step.rank

    def part(source, dest, edge):
        if None in (source, dest):
            return None
        return step.data(counts[(source + 2 * dest + edge) % 5], source, dest, edge)

    if isinstance(comm, ucomm.Cart):  # what goes down an axis arrives from above
        outgoing = [part(rank, dest, place) for place, dest in enumerate(comm.destinations)]
        incoming = [part(source, rank, place ^ 1) for place, source in enumerate(comm.sources)]
    else:
        dests, sources = comm.destinations, comm.sources
        outgoing = [part(rank, dest, dests[:at].count(dest)) for at, dest in enumerate(dests)]
        incoming = [part(each, rank, sources[:at].count(each)) for at, each in enumerate(sources)]
    exchange(step, "neighbor_", outgoing, incoming)


@mixed(12, on=ucomm.Cart)
def halo_exchange(step):
    """Each rank holds a block of one array, with ghost cells and their corners around it."""
    cart, width = step.comm, step.random.randint(1, 2)
    block = [step.random.randint(width, step.random.choice((4, 60))) for _ in cart.dims]
    whole = step.data([length * ranks for length, ranks in zip(block, cart.dims, strict=True)])
    for axis, is_periodic in enumerate(cart.periods):
        widths = [(width * (other == axis),) * 2 for other in range(whole.ndim)]
        filling = {"mode": "wrap"} if is_periodic else {"constant_values": 99}
        whole = np.pad(whole, widths, **filling)
    spans = zip(cart.coords, block, strict=True)
    filled = whole[tuple(slice(at * length, (at + 1) * length + 2 * width) for at, length in spans)]
    grid, inside = step.blank(filled), (slice(width, -width),) * whole.ndim
    grid[inside] = filled[inside]
    step.call("halo_exchange", grid, width, corners=True, expect=filled)


# Windows


def new_window(step, values):
    step.lane.calls += 1
    flavor = step.random.choice(("create", "allocate", "shared"))
    if flavor == "create":
        return step.lane.invoke(step.comm.window, step.copy(values))
    window = step.lane.invoke(
        step.comm.allocate_window, values.shape, values.dtype, shared=flavor == "shared"
    )
    window.array[...] = values
    return window


def access(step, window, name, *arguments):
    step.lane.calls += 1
    if step.own.random() < 0.5:
        return step.lane.invoke(getattr(window, name), *arguments)
    return step.lane.invoke(step.lane.invoke(getattr(window, f"i{name}"), *arguments).wait)


@mixed(1)
def window_between_fences(step):
    (source, dest), root = shuffled_ring(step), step.root()
    count = step.count() if step.dtype != "f2" else min(step.count(), 20_000)
    xs = [step.data(count, rank) for rank in range(step.size)]
    place = np.s_[::-1] if step.chance(0.2) and count < 20_000 else np.s_[:]
    with new_window(step, xs[step.rank]) as window:
        window.fence()
        step.check("get", access(step, window, "get", step.blank(xs[dest]), dest), xs[dest])
        access(step, window, "put", step.copy(xs[step.rank][place]), dest, place)
        window.fence()
        step.check("put", window.array, xs[source])
        window.fence()
        access(step, window, "accumulate", step.copy(xs[step.rank]), root)
        window.fence()
        if step.rank == root:
            step.check("accumulate", window.array, functools.reduce(np.add, xs, xs[source]))


@mixed(1)
def window_under_locks(step):
    """Every rank takes tickets atomically, and counts by get and put under an exclusive lock."""
    root, turns, count = step.root(), step.random.randint(1, 4), np.empty(1, int)
    with new_window(step, np.zeros(2, int)) as window:
        window.fence(last=True)
        tickets = []
        for _ in range(turns):
            with window.lock(root, shared=True) if step.own.random() < 0.7 else window.lock_all():
                tickets.append(int(access(step, window, "fetch_and_op", 1, root)))
            with window.lock(root):
                access(
                    step, window, "put", access(step, window, "get", count, root, 1) + 1, root, 1
                )
        everyones = sorted(itertools.chain(*step.result("allgather", tickets)))
        step.check("fetch_and_op", everyones, list(range(turns * step.size)))
        step.check("lock", window.array, np.full(2, len(everyones) * (step.rank == root)))


# New communicators. These give the new one, and the ranks of the old one that it must have.


def dup(step):
    return step.result("dup"), range(step.size)


def split(step):
    colors = [step.random.choice((0, 0, 0, 1, 1, None)) for _ in range(step.size)]
    keys = [step.random.randrange(3) for _ in range(step.size)]
    color = colors[step.rank]
    ranks = sorted(
        (rank for rank in range(step.size) if colors[rank] == color), key=keys.__getitem__
    )
    return step.result("split", color, keys[step.rank]), None if color is None else ranks


def split_by_host(step):
    hosts = step.result("allgather", step.lane.host)
    ranks = [rank for rank, host in enumerate(hosts) if host == step.lane.host]
    return step.result("split_by_host"), ranks


def create(step):
    ranks = step.random.sample(range(step.size), step.root() + 1)
    made = step.result("create", step.comm.group.include(ranks))
    return made, ranks if step.rank in ranks else None


def cart(step):
    if isinstance(step.comm, ucomm.Cart) and len(step.comm.dims) == 2:
        row, columns = step.comm.coords[0], step.comm.dims[1]
        return step.result("sub", [False, True]), range(row * columns, (row + 1) * columns)
    periods = [step.chance() for _ in range(step.random.randint(1, 2))]
    return step.result("cart", [0] * len(periods), periods), range(step.size)


def graph(step):
    edges = [(step.root(), step.root()) for _ in range(step.random.randint(0, 3 * step.size))]
    sources = [source for source, dest in edges if dest == step.rank]
    destinations = [dest for source, dest in edges if source == step.rank]
    return step.result("graph", sources, destinations), range(step.size)


def derive(step):
    comm, ranks = step.random.choice([dup, split, split_by_host, create, cart, cart, graph])(step)
    members = None if comm is None else comm.group.translate(range(comm.size), step.comm.group)
    step.check("a new communicator", members, None if ranks is None else list(ranks))
    return comm
