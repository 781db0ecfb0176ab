"""``ucomm.integrations.jax``. Each test imports JAX, so that only a run asks for it."""

import functools
import time

import numpy as np
import pytest
from support.ranks import line_here, on_ranks

import ucomm

pytestmark = pytest.mark.libraries
on_three = on_ranks(3, ["shm"])


def load():
    import jax

    from ucomm.integrations import jax as ujax

    return jax, jax.numpy, ujax


def calls_of(comm):
    """Each call, and what it makes of all ranks' inputs, stacked, for all ranks."""
    _, jnp, ujax = load()
    rank, size = comm.rank, comm.size
    following, preceding = (rank + 1) % size, (rank - 1) % size
    chain = {"dest": following or None, "source": preceding if rank else None}

    def on_all(x):
        return jnp.stack([x] * size)

    def transposed(xs):
        return xs.reshape(size, size, -1).swapaxes(0, 1).reshape(xs.shape)

    def call(function, *arguments, **options):
        return lambda x: function(x, *arguments, **options, comm=comm)

    return {
        "sum": (call(ujax.allreduce), lambda xs: on_all(xs.sum(0, xs.dtype))),
        "mean": (call(ujax.allreduce, "mean"), lambda xs: on_all(xs.mean(0))),
        "bcast": (call(ujax.bcast, 1), lambda xs: on_all(xs[1])),
        "allgather": (call(ujax.allgather), on_all),
        "alltoall": (call(ujax.alltoall), transposed),
        "ring": (
            call(ujax.sendrecv, dest=following, source=preceding, tag="ring"),
            lambda xs: jnp.roll(xs, 1, 0),
        ),
        "chain": (call(ujax.sendrecv, **chain), lambda xs: jnp.roll(xs, 1, 0).at[0].set(0)),
    }


def inputs(comm, *shape, dtype="float32", seed=0):
    """Every rank's input: small integers, so that sums are exact in any dtype."""
    return np.random.default_rng(seed).integers(0, 9, (comm.size, *shape)).astype(dtype)


def assert_close(actual, expected, what=""):
    jax, _, _ = load()
    assert jax.tree.structure(actual) == jax.tree.structure(expected), what
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(one, jax.Array), what
        assert (one.shape, one.dtype) == (other.shape, other.dtype), what
        one, other = (np.asarray(each).astype(complex) for each in (one, other))
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, err_msg=what)


def own(comm, tree):
    return load()[0].tree.map(lambda xs: xs[comm.rank], tree)


@on_three
def test_arrays_compiled_and_not(comm):
    jax, _, ujax = load()
    xs = inputs(comm, 6, 2)
    for name, (call, model) in calls_of(comm).items():
        for run in call, jax.jit(call):
            assert_close(run(xs[comm.rank]), jax.jit(model)(xs)[comm.rank], name)
    assert_close(ujax.allreduce(xs[comm.rank], "max", comm=comm), xs.max(0))
    assert ujax.allreduce(1) == 3
    with jax.disable_jit():
        assert ujax.allgather(comm.rank, comm=comm).tolist() == [0, 1, 2]


@on_three
def test_pytrees_of_all_kinds_of_leaves(comm):
    jax, jnp, _ = load()

    @functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=[])
    class Layer:
        def __init__(self, w):
            self.w = w

    tree = {
        "layers": [Layer(inputs(comm, 3, 50_000)), (inputs(comm, 3, dtype=jnp.bfloat16), None)],
        "counts": inputs(comm, 3, 1, 2, 1, 2, 1, dtype="int32"),
        "empty": inputs(comm, 0, 2),
        "complex": inputs(comm, 3, dtype="complex64") * 1j,
    }
    calls = calls_of(comm)
    del calls["mean"]
    for name, (call, model) in calls.items():
        expected = jax.jit(functools.partial(jax.tree.map, model))(tree)
        assert_close(jax.jit(call)(own(comm, tree)), own(comm, expected), name)
        assert call({}) == {}


@on_three
def test_an_input_is_overwritten_only_if_nothing_else_needs_it(comm):
    jax, jnp, _ = load()
    xs = inputs(comm, 1 << 20)
    for name in "sum", "bcast":
        call, model = calls_of(comm)[name]

        def program(x, call=call):
            doubled = 2 * x
            return call(x), call([doubled, doubled]), doubled

        x, result = jnp.array(xs[comm.rank]), model(xs)[comm.rank]
        expected = result, [2 * result, 2 * result], 2 * x
        assert_close(jax.jit(program)(x), expected, name)
        assert_close(x, xs[comm.rank], name)
        address = x.unsafe_buffer_pointer()
        donated = jax.jit(call, donate_argnums=0)(x)
        assert_close(donated, result, name)
        assert donated.unsafe_buffer_pointer() == address


@on_three
def test_what_can_only_be_moved(comm):
    jax, jnp, ujax = load()
    rank = comm.rank
    state = jax.random.key(rank), jnp.bool(rank == 2), jnp.full(2, rank, jnp.float8_e4m3fn)
    key, flag, narrow = jax.jit(lambda x: ujax.bcast(x, 2, comm=comm))(state)
    assert (key == jax.random.key(2), flag, narrow.tolist()) == (True, True, [2, 2])
    keys, flags, narrow = ujax.allgather(state, comm=comm)
    assert keys.shape == (3,) and keys[1] == jax.random.key(1)
    assert (flags.tolist(), narrow[:, 0].tolist()) == ([False, False, True], [0, 1, 2])


@on_three
def test_the_gradients_of_integers_are_passed_through(comm):
    jax, jnp, _ = load()
    state = {"weights": jnp.full(3, comm.rank + 1.0), "steps": jnp.arange(3)}
    gradient = jax.grad(lambda state: (state["weights"] ** 2).sum(), allow_int=True)
    for name, (call, _) in calls_of(comm).items():
        expected = call(2 * state["weights"])
        for result in (
            call(gradient(state)),
            jax.jit(call)(gradient(state)),
            jax.jit(lambda state, call=call: call(gradient(state)))(state),
        ):
            assert_close(result["weights"], expected, name)
            assert result["steps"].dtype == jax.dtypes.float0
            assert result["steps"].shape == expected.shape == call(gradient(state)["steps"]).shape


@pytest.mark.parametrize("name", ["sum", "mean", "bcast", "allgather", "alltoall", "ring", "chain"])
def test_derivatives_and_batches_are_those_of_the_whole_job(job, name):
    def body(comm):
        jax, jnp, _ = load()
        call, model = calls_of(comm)[name]

        def derive(function, x, v, weights):
            def loss(x):
                return (weights * function(function(x) * 0.1) ** 2).sum()

            return {
                "forward": jax.jvp(function, (x,), (v,))[1],
                "reverse": jax.grad(loss)(x),
                "forward over reverse": jax.jvp(jax.grad(loss), (x,), (v,))[1],
                "reverse over reverse": jax.grad(lambda x: (jax.grad(loss)(x) * v).sum())(x),
                "checkpoint": jax.grad(jax.checkpoint(loss))(x),
                "batch": jax.vmap(function, -1, -1)(jnp.stack([x, v], -1)),
                "batched gradient": jax.vmap(jax.grad(loss), -1, -1)(jnp.stack([x, v], -1)),
            }

        xs, vs = inputs(comm, 3, 2), inputs(comm, 3, 2, seed=1)
        shape = jax.eval_shape(lambda xs: model(model(xs)), xs).shape
        arguments = xs, vs, inputs(comm, *shape[1:], seed=2)
        expected = jax.jit(functools.partial(derive, model))(*arguments)
        actual = jax.jit(functools.partial(derive, call))(*own(comm, arguments))
        assert_close(actual, own(comm, jax.device_get(expected)))

    job(3).run(body)


@on_three
def test_a_rank_that_ignores_a_result_still_takes_part_in_its_gradient(comm):
    jax, jnp, ujax = load()

    def loss(x):
        total = ujax.allreduce({"x": x, "steps": 1, "constant": 1.0}, comm=comm)
        return total["x"] * total["steps"] if comm.rank == 0 else jnp.float32(0)

    def scanned(x):
        return jax.lax.scan(lambda total, _: (total + loss(x), None), 0.0, length=1)[0]

    for function in loss, jax.jit(loss), scanned, jax.checkpoint(lambda x: loss(x) + 0 * x):
        assert jax.grad(function)(1.0) == jax.jit(jax.grad(function))(1.0) == 3


@on_three
def test_a_pipeline_is_differentiated_through_all_stages(comm):
    jax, _, ujax = load()

    def loss(weight):
        x = weight
        if comm.rank > 0:
            x = weight * ujax.sendrecv(weight, dest=None, source=comm.rank - 1, comm=comm)
        if comm.rank < 2:
            return ujax.sendrecv(x, dest=comm.rank + 1, source=None, comm=comm)
        return x

    assert jax.jit(jax.grad(loss))([2.0, 3.0, 5.0][comm.rank]) == [15, 10, 6][comm.rank]


def sent_in_order(comm, program, *arguments):
    """The numbers that a program sends, as they arrive at ordinary receives."""
    program(lambda x: load()[2].sendrecv(x, dest=comm.rank, source=None, comm=comm), *arguments)
    comm.send(None, comm.rank)
    arrived = []
    while (message := comm.recv(comm.rank)) is not None:
        arrived.append(message.item())
    return arrived


def slowly_zero(jnp, matrix):
    """Work that XLA spreads over its threads, and that later operations could overtake."""
    return jnp.minimum(jnp.abs(matrix @ matrix @ matrix).sum(), 0)


@on_three
def test_calls_with_unused_results_keep_their_order_in_control_flow(comm):
    jax, jnp, _ = load()
    lax = jax.lax

    def program(send, matrix):
        def condition(i):
            send(i)
            return i < 7

        send(slowly_zero(jnp, matrix))
        send(1)
        lax.scan(lambda _, i: (None, send(i)), None, jnp.arange(2, 4))
        lax.cond(matrix[0, 0] > 0, lambda: send(4), lambda: send(-1))
        lax.while_loop(condition, lambda i: (send(i + 1), i + 2)[1], 5)
        jax.jit(send)(8)
        for i in range(9, 30):
            send(i + slowly_zero(jnp, matrix + i) if i % 7 == 0 else i)

    for run in program, jax.jit(program, static_argnums=0):
        assert sent_in_order(comm, run, jnp.ones((300, 300))) == list(range(30))


@on_three
def test_grad_neither_drops_nor_repeats_nor_hoists_a_call(comm):
    jax, _, _ = load()

    def program(send):
        def step(x, i):
            send(i)
            send(9)
            return x * x, None

        for body in step, jax.checkpoint(step):
            jax.grad(lambda x, body=body: jax.lax.scan(body, x, np.arange(2))[0])(1.0)

    for run in program, jax.jit(program, static_argnums=0):
        assert sent_in_order(comm, run) == [0, 9, 1, 9] * 2


@on_three
def test_the_backward_pass_makes_its_calls_in_reverse(comm):
    jax, _, ujax = load()

    def loss(x):
        return sum(k * ujax.sendrecv(x, dest=None, source=comm.rank, comm=comm) for k in (1, 2, 3))

    for gradient in jax.grad(loss), jax.jit(jax.grad(loss)):
        for _ in range(3):
            comm.send(np.float32(0), comm.rank)
        gradient(1.0)
        assert [comm.recv(comm.rank) for _ in range(3)] == [3, 2, 1]


@on_three
def test_a_call_on_an_array_matches_the_communicators(comm):
    jax, _, ujax = load()
    x = inputs(comm, 3)[comm.rank]
    peers = {"dest": (comm.rank + 1) % 3, "source": (comm.rank - 1) % 3}
    for name in "allreduce", "bcast", "allgather", "alltoall", "sendrecv":
        options = peers if name == "sendrecv" else {}
        ordinary = functools.partial(getattr(comm, name), **options)
        compiled = jax.jit(functools.partial(getattr(ujax, name), **options, comm=comm))
        assert np.array_equal((ordinary if comm.rank == 1 else compiled)(x), ordinary(x)), name


@on_three
def test_ordinary_calls_do_not_overtake_a_function_whose_input_is_not_ready(comm):
    jax, jnp, ujax = load()
    prepare = jax.jit(functools.partial(slowly_zero, jnp))
    total = jax.jit(lambda x: ujax.allreduce(x + 1, comm=comm))
    matrix = jnp.ones((600, 600) if comm.rank == 0 else (2, 2))
    for run in total, total.lower(prepare(matrix)).compile():
        for _ in range(3):
            before = comm.iallreduce(np.float32(10))
            result = run(prepare(matrix))
            assert (comm.allreduce(np.float32(100)), result, before.wait()) == (300, 3, 30)


@on_three
def test_calls_can_be_made_in_a_custom_gradient(comm):
    jax, _, ujax = load()
    shared = jax.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, g: (ujax.allreduce(g, "mean", comm=comm),))
    assert jax.jit(jax.grad(lambda x: shared(x) * comm.rank))(1.0) == 1


@on_three
def test_bad_arguments_are_named(comm):
    jax, jnp, ujax = load()
    x = jnp.ones(4)

    class Key(int):
        def __repr__(self):
            return "key"

    for kind, text, call in [
        (TypeError, "op='max' cannot be diff", jax.grad(lambda x: ujax.allreduce(x, "max").sum())),
        (TypeError, "op must be a name", lambda x: ujax.allreduce(x, jnp.add)),
        (ValueError, "average", lambda x: ujax.allreduce(x, "average", comm=comm)),
        (TypeError, "comm must be a ucomm.Comm", lambda x: ujax.allgather(x, comm=0)),
        (ValueError, "root is 3", lambda x: ujax.bcast(x, 3)),
        (TypeError, "root is traced", lambda x: jax.jit(ujax.bcast)(x, 0)),
        (TypeError, r"'mean' does not suit x\[1\]", lambda x: ujax.allreduce([x, 1], "mean")),
        (TypeError, "x is None", lambda x: ujax.bcast(None)),
        (TypeError, "source", lambda x: ujax.sendrecv(x, dest=0, source=ucomm.ANY)),
        (ValueError, r"x\[0\] has the shape \(4,\)", lambda x: ujax.alltoall([x])),
        (TypeError, r"x\['name'\] is no array", lambda x: ujax.bcast({"name": "text"})),
        (ValueError, r"called x\[key\]", lambda x: ujax.bcast({Key(0): x, Key(1): x})),
        (ValueError, "no axis to split", jax.vmap(ujax.alltoall)),
        (TypeError, "int4", lambda x: ujax.bcast(x.astype(jnp.int4))),
        (TypeError, "random key", lambda x: ujax.allreduce(jax.random.key(0))),
    ]:
        with pytest.raises(kind, match=text):
            call(x)
    highest = jax.grad(lambda x: x * ujax.allreduce(jax.lax.stop_gradient(x), "max", comm=comm))
    assert highest(float(comm.rank)) == 2


@on_three
def test_a_mismatch_is_raised_as_itself_with_the_users_line(comm):
    jax, jnp, ujax = load()
    line = line_here(4)

    @functools.partial(jax.jit, static_argnums=0)
    def total(comm, x, matrix):
        x = ujax.allreduce(x + slowly_zero(jnp, matrix), comm=comm)
        return jax.lax.while_loop(lambda x: x[0] != 3, lambda x: x, x)  # endless on garbage

    for matrix in jnp.ones((2, 2)), jnp.ones((300, 300)):
        broken = comm.dup()
        total.lower(broken, x := jnp.ones(1 + comm.rank), matrix).compile()
        comm.barrier()
        with pytest.raises(ucomm.MismatchError, match="calls do not match") as caught:
            total(broken, x, matrix @ matrix)
        assert f"at {line}" in str(caught.value)
    assert total(comm, jnp.ones(1), matrix) == 3
    jax.effects_barrier()


@on_three
def test_other_keys_or_shapes_never_pass_unnoticed(comm):
    _, jnp, _ = load()
    is_odd = comm.rank == 1
    for name in "sum", "bcast", "allgather", "alltoall", "ring":
        for x in (
            {"b" if is_odd else "a": jnp.ones(3)},
            jnp.ones(3 if is_odd else 6),
            {"a": jnp.ones(3 if is_odd else 6)},
            jnp.ones(3, int if is_odd else float),
        ):
            call, _ = calls_of(comm.dup())[name]
            try:
                call(x)
                has_raised = False
            except ucomm.MismatchError:
                has_raised = True
            must_raise = {"bcast": not is_odd, "ring": comm.rank > 0}.get(name, True)
            assert has_raised == must_raise, (name, x)


START = """
    import jax, jax.numpy as jnp, ucomm
    from ucomm.integrations import jax as ujax
    comm = ucomm.world()
    ujax.allreduce(1)
"""


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_rank_that_has_ended_is_raised(launch, ending):
    code = f"""{START}
    if rank == 1:
        {ending}
    try:
        jax.jit(lambda x: ujax.allreduce(jnp.sin(x)))(jnp.ones((1500, 1500)))
    except ucomm.RankFailedError as error:
        print(error.ranks, ujax.allreduce(1, comm=comm.shrink()))
    """
    job = launch(2, code, "--keep-going", "--bind", "none").finish()
    assert job.out == "(1,) 1\n" and "Traceback" not in job.err, job.err


def test_a_function_on_several_devices_is_refused(launch):
    code = f"""{START}
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    jax.jit(ujax.allreduce)(jax.device_put(jnp.ones(4), rows))
    """
    job = launch(1, code, env={"JAX_NUM_CPU_DEVICES": "2"}).finish()
    assert "more than 1 device: [ucomm.integrations.jax]" in job.err, job.err


def test_a_deadlock_is_raised_also_from_another_thread_than_the_callers(launch):
    """XLA chooses its thread by a race, so the second round hands the callback over itself."""
    code = f"""{START}
    from concurrent.futures import ThreadPoolExecutor
    from ucomm.integrations.jax import execution
    call_back, pool = execution._call_back, ThreadPoolExecutor(1)
    for _ in range(2):
        try:
            jax.jit(lambda x: ujax.sendrecv(x, dest=None, source=1 - rank))(1.0)
        except ucomm.DeadlockError:
            print(ujax.allreduce(1))
        execution._call_back = lambda *arguments: pool.submit(call_back, *arguments).result()
    """
    assert launch(2, code).succeed() == "2\n" * 4


def test_a_call_that_cannot_be_stopped_ends_the_job(launch):
    code = f"""{START}
    total = jax.jit(ujax.allreduce).lower(1.0).compile()
    if rank == 1:
        time.sleep(50)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        total(1.0)
    except KeyboardInterrupt:
        print("going on with freed memory")
    """
    began = time.monotonic()
    job = launch(2, code).finish()
    assert (job.returncode, job.out) == (1, "") and time.monotonic() - began < 50
    assert "KeyboardInterrupt" in job.err and "this allreduce cannot be stopped" in job.err
