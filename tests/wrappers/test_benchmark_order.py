import collections
import itertools
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import relay_gym
from relay_gym.benchmarks import Benchmark, get_dataset
from relay_gym.core.errors import Notice
from relay_gym.wrappers import (
    CycleOverBenchmarks,
    CycleOverBenchmarksIterator,
    IterateOverBenchmarks,
    RandomOrderBenchmarks,
    make_vector_env,
)
from toy_env import URIS, Digits, visit


def from_function(env, benchmarks):
    return CycleOverBenchmarksIterator(env, lambda: benchmarks)


def generate_uris():
    yield from URIS


ORDERED = [IterateOverBenchmarks, CycleOverBenchmarks, from_function]
every_wrapper = pytest.mark.parametrize("wrap", [*ORDERED, RandomOrderBenchmarks])
list_or_iterator = pytest.mark.parametrize("kind", [list, iter])
INFINITE = get_dataset("generator://random-v0")


@list_or_iterator
def test_iterating_ends_with_stop_iteration_every_time(kind):
    env = IterateOverBenchmarks(Digits(), kind(URIS))
    assert visit(env, 5) == URIS
    for _ in range(2):
        with pytest.raises(StopIteration, match="every benchmark") as caught:
            env.reset()
        assert isinstance(caught.value, relay_gym.Error)


@pytest.mark.parametrize("wrap", ORDERED)
def test_an_infinite_suite_is_read_lazily(wrap):
    uris = INFINITE.benchmark_uris()
    assert visit(wrap(Digits(), uris), 2) == URIS[:2]
    assert next(uris) == URIS[2]
    assert visit(wrap(Digits(), INFINITE), 5) == URIS


@list_or_iterator
def test_a_cycle_repeats_and_its_fork_is_a_cycle(kind):
    env = CycleOverBenchmarks(Digits(), kind(URIS))
    visit(env, 3)
    twin = env.fork()
    assert type(twin) is CycleOverBenchmarks
    assert visit(twin, 12) == visit(env, 12) == (URIS * 3)[3:]


def test_the_function_is_called_again_and_a_fork_starts_anew():
    calls = itertools.count()
    env = CycleOverBenchmarksIterator(Digits(), lambda: URIS[next(calls) :][:2])
    assert visit(env, 3) == [URIS[0], URIS[1], URIS[1]]
    assert visit(env.fork(), 2) == [URIS[2], URIS[3]]
    assert visit(env, 1) == [URIS[2]]


@every_wrapper
def test_the_seed_and_options_reach_the_environment(wrap):
    env, plain, options = wrap(Digits(), URIS), Digits(), {"memory": ("seen",)}
    env.reset(seed=7, options=options)
    plain.reset(seed=7)
    assert (env.state.seed, env.state.memory) == (plain.state.seed, ("seen",))
    assert options == {"memory": ("seen",)}


@pytest.mark.parametrize("wrap", ORDERED)
def test_a_seed_does_not_move_the_order(wrap):
    assert visit(wrap(Digits(), URIS), 5, seed=3) == URIS


@every_wrapper
@pytest.mark.parametrize("given", [{"benchmark": URIS[1]}, {"options": {"benchmark": URIS[1]}}])
def test_passing_a_benchmark_is_a_type_error_and_uses_none_up(wrap, given):
    env = wrap(Digits(), URIS[:1])
    with pytest.raises(TypeError, match="chooses the benchmark"):
        env.reset(**given)
    assert visit(env, 1) == URIS[:1]


@every_wrapper
@pytest.mark.parametrize(
    ("benchmarks", "message"),
    [
        ([], "empty"),
        ({}, "empty"),
        (URIS[0], "in a list"),
        (INFINITE[0], "in a list"),
        (3, "iterable"),
    ],
)
def test_a_bad_suite_fails_at_once(wrap, benchmarks, message):
    with pytest.raises(relay_gym.Error, match=message):
        wrap(Digits(), benchmarks)


@pytest.mark.parametrize("wrap", [CycleOverBenchmarks, from_function, RandomOrderBenchmarks])
def test_an_empty_iterator_cannot_repeat(wrap):
    with pytest.raises(relay_gym.Error, match="no benchmarks"):
        wrap(Digits(), iter([])).reset()


@pytest.mark.parametrize(
    "make",
    [
        lambda env: IterateOverBenchmarks(env, URIS),
        lambda env: IterateOverBenchmarks(env, iter(URIS)),
        lambda env: CycleOverBenchmarks(env, URIS, fork_shares_iterator=True),
        lambda env: CycleOverBenchmarks(env, INFINITE.split("test")),
        lambda env: CycleOverBenchmarksIterator(env, generate_uris),
        lambda env: RandomOrderBenchmarks(env, URIS),
    ],
)
def test_a_pickled_wrapper_goes_on_where_it_was(make):
    env = make(gymnasium.make(Digits.env_id))
    visit(env.fork(), 2)
    visit(env, 1)
    copy = pickle.loads(pickle.dumps(env))
    assert visit(copy, 4) == visit(env, 4)


@pytest.mark.parametrize("wrap", [*ORDERED[1:], RandomOrderBenchmarks])
@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_gymnasiums_checker_can_make_the_stack_again(wrap):
    env = wrap(gymnasium.make(Digits.env_id), URIS[:1])
    check_env(env)
    assert type(env.spec.make()) is type(env)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20)), max_size=40), st.booleans())
def test_any_family_of_forks_keeps_its_positions(moves, lazy):
    family = [IterateOverBenchmarks(Digits(), INFINITE.benchmarks() if lazy else INFINITE)]
    positions = [0]
    for forks, member in moves:
        member %= len(family)
        if forks:
            family.append(family[member].fork())
            positions.append(positions[member])
        else:
            assert visit(family[member], 1) == [INFINITE[positions[member]].uri]
            positions[member] += 1


@pytest.mark.parametrize("chain", [False, True])
def test_thousands_of_forks_do_not_nest(chain):
    env = twin = IterateOverBenchmarks(Digits(), generate_uris())
    for _ in range(5000):
        twin = (twin if chain else env).fork()
    assert visit(twin, 5) == visit(env, 5) == URIS


@pytest.mark.parametrize("shared", [False, True])
@list_or_iterator
def test_threads_can_read_one_generator(shared, kind):
    uris = list(itertools.islice(INFINITE.benchmark_uris(), 200))

    def slowly():
        for uri in uris:
            time.sleep(1e-5)  # Lets another thread enter while the generator runs.
            yield uri

    env = IterateOverBenchmarks(Digits(), kind(slowly()), fork_shares_iterator=shared)
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda twin: visit(twin, 50), [env.fork().fork() for _ in range(4)]))
    if shared:
        assert sorted(itertools.chain(*seen)) == sorted(uris)
    else:
        assert seen == [uris[:50]] * 4


@pytest.mark.parametrize("end", [lambda forks: forks[0].close(), list.clear])
def test_a_closed_or_dropped_fork_holds_no_buffer(end):
    alive = weakref.WeakSet()

    def benchmarks():
        for index in itertools.count():
            alive.add(benchmark := Benchmark(f"test://{index}", dict))
            yield benchmark

    env = IterateOverBenchmarks(Digits(), benchmarks())
    forks = [env.fork()]
    visit(env, 100)
    assert len(alive) == 100
    end(forks)
    visit(env, 100)
    assert len(alive) == 1


def test_closing_leaves_a_shared_iterator_to_the_others():
    env = IterateOverBenchmarks(Digits(), generate_uris(), fork_shares_iterator=True)
    twin = env.fork()
    visit(env, 1)
    env.close()
    assert visit(twin, 4) == URIS[1:]
    with pytest.raises(relay_gym.Error, match="closed"):
        env.reset()


def test_random_order_is_uniform():
    counts = collections.Counter(visit(RandomOrderBenchmarks(Digits(), iter(URIS), rng=0), 2000))
    assert sorted(counts) == URIS
    assert all(320 < count < 480 for count in counts.values())


def test_random_order_follows_its_generator_until_it_is_seeded():
    first, second, third = (
        RandomOrderBenchmarks(Digits(), URIS, np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert visit(first, 20) == visit(second, 20) != visit(third, 20)
    assert visit(first, 1, seed=0) + visit(first, 20) == visit(third, 1, seed=0) + visit(third, 20)


def test_a_random_fork_has_its_own_reproducible_stream():
    def streams(forks):
        env = RandomOrderBenchmarks(Digits(), URIS)
        env.reset(seed=4)
        return [visit(member, 30) for member in [env, *(env.fork() for _ in range(forks))]]

    assert streams(2) == streams(2)
    assert len(set(map(tuple, streams(2)))) == 3
    assert streams(2)[0] == streams(0)[0]


def test_random_order_takes_an_infinite_dataset_but_not_an_endless_iterator():
    assert len(set(visit(RandomOrderBenchmarks(Digits(), INFINITE, rng=0), 20))) == 20
    with pytest.raises(relay_gym.Error, match="may be infinite"):
        RandomOrderBenchmarks(Digits(), itertools.cycle(URIS))


@pytest.mark.parametrize(
    "make",
    [
        lambda env, suite, **more: IterateOverBenchmarks(env, suite * 9, **more),
        lambda env, suite, **more: CycleOverBenchmarks(env, iter(suite), **more),
        lambda env, suite, **more: CycleOverBenchmarksIterator(env, lambda: suite, **more),
        lambda env, suite, **more: RandomOrderBenchmarks(env, suite, 0, **more),
    ],
)
def test_a_bad_benchmark_can_be_skipped_and_is_reported_once(make, tmp_path):
    (broken := tmp_path / "broken.relay").write_text("def @main(")
    bad = [str(broken), "benchmark://nowhere-v0/1"]
    inner = gymnasium.make("relay_gym/GraphBuild-v0")
    with pytest.raises(relay_gym.Error):
        visit(make(inner, [*bad, URIS[0]]), 8)
    env = make(inner, [*bad, URIS[0]], skip_errors=True)
    with pytest.warns(Notice, match="skipped") as notices:
        infos = [env.reset(seed=seed)[1] for seed in range(8)]
    assert {info["benchmark"] for info in infos} == {URIS[0]} and len(notices) == 2
    assert {name for info in infos for name in info.get("skipped", ())} == {*env.skipped} == {*bad}
    with (
        pytest.warns(Notice),
        pytest.raises(relay_gym.Error, match=r"no benchmark works|been used"),
    ):
        make(inner, bad, skip_errors=True).reset()


@pytest.mark.parametrize("order", ["split", "random"])
def test_vector_environments_skip_too(order):
    envs = make_vector_env(Digits, 1, ["missing.relay", URIS[0]], order=order, skip_errors=True)
    with pytest.warns(Notice, match=r"missing\.relay"):
        assert {envs.reset(seed=seed)[1]["benchmark"][0] for seed in range(8)} == {URIS[0]}


@pytest.mark.parametrize("wrapper", [IterateOverBenchmarks, CycleOverBenchmarks])
def test_a_wrapper_over_a_generator_copies_and_says_why_it_does_not_pickle(wrapper):
    env = wrapper(Digits(), (uri for uri in URIS))
    env.reset()
    with pytest.raises(relay_gym.Error, match="CycleOverBenchmarksIterator"):
        pickle.dumps(env)
    assert visit(deepcopy(env), 2) == visit(env, 2) == URIS[1:3]
