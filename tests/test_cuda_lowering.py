"""The structure of the program that is lowered for CUDA. No test here needs a GPU."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jqn
import jqn.optax
from jqn.execution import placement


@pytest.fixture(autouse=True)
def float32(float64):
    with jax.enable_x64(False):
        yield


def lower(function, *shapes, platform="cuda"):
    inputs = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=(platform,))


def cosh_loss(x):
    return jnp.cosh(x - 1).sum()


def solve(center, **options):
    return jqn.lbfgs(lambda x: jnp.cosh(x - center).sum(), 0 * center, **options).params


class Program:
    def __init__(self, lowered):
        self._module = lowered.compiler_ir()
        self._functions = {f.name.value: f.operation for f in self._module.body.operations}
        self.main = self._functions["main"]
        # In program order: the loop over both stages, and then that of the iteration.
        self.loops = self.find(self.main, "while")

    def iterate_operations(self, operation, enters_regions=True):
        """The operations nested in `operation`, through calls."""
        for block in (block for region in operation.regions for block in region.blocks):
            for inner in (view.operation for view in block.operations):
                yield inner
                if inner.name == "func.call":
                    callee = self._functions[inner.attributes["callee"].value]
                    yield from self.iterate_operations(callee, enters_regions)
                elif enters_regions:
                    yield from self.iterate_operations(inner)

    def list_control_flow(self, operation):
        """The loops and branches directly in `operation`, and the evaluations of `cosh_loss`."""
        names = (op.name.partition(".")[2] for op in self.iterate_operations(operation, False))
        return [name for name in names if name in {"while", "case", "cosh"}]

    def find(self, operation, name):
        return [op for op in self.iterate_operations(operation) if op.name == f"stablehlo.{name}"]

    def count_round_trips(self, loop):
        """The tests of a value in the body of `loop`. A loop of constant length has none."""
        conditions = [inner.regions[0].blocks[0].operations for inner in self.find(loop, "while")]
        names = [[view.operation.name for view in condition] for condition in conditions]
        counted = ["stablehlo.constant", "stablehlo.compare", "stablehlo.return"]
        return len(names) - names.count(counted) + len(self.find(loop, "case"))


def get_shapes(operations):
    return [tuple(result.type.shape) for op in operations for result in op.results]


@pytest.mark.parametrize(("size", "loop_count"), [(3, 1), (40, 1), (10**7, 0)])
def test_round_trip_count_per_evaluation(size, loop_count):
    """The only inner loop is the one that runs several cheap evaluations for each test."""
    program = Program(lower(solve, (size,)))
    iteration = program.loops[1]
    assert len(program.find(iteration, "while")) == loop_count
    assert program.count_round_trips(iteration) == 0


def test_a_step_that_accepts_its_first_trial_has_one_round_trip():
    solver = jqn.solver(cosh_loss)
    state = jax.eval_shape(solver.init, jnp.zeros(40))
    program = Program(jax.jit(solver.step).trace(state).lower(lowering_platforms=("cuda",)))
    assert program.list_control_flow(program.main) == ["cosh", "while"]
    assert program.count_round_trips(program.loops[1]) == 0


@pytest.mark.parametrize(("size", "first_trial"), [(40, ["cosh"]), (10**8, [])])
def test_optax_takes_the_first_trial_of_a_cheap_loss_without_a_round_trip(size, first_trial):
    def update(x, value, grad):
        optimizer = jqn.optax.lbfgs()
        state = optimizer.init(x)
        return optimizer.update(grad, state, x, value=value, grad=grad, value_fn=cosh_loss)

    program = Program(lower(update, (size,), (), (size,)))
    assert program.list_control_flow(program.main) == ["while", *first_trial, "while"]


def test_newton_takes_its_first_trial_without_a_round_trip():
    program = Program(lower(lambda x: jqn.newton(cosh_loss, x).params, (4,)))
    assert program.list_control_flow(program.loops[1])[:2] == ["cosh", "while"]


def test_the_loop_of_rounds_updates_no_separate_scalar():
    """Each would be a kernel of its own."""
    (body,) = Program(lower(solve, (10**7,))).loops[1].regions[1].blocks
    outputs = zip(list(body.operations)[-1].operands, body.arguments, strict=True)
    types = [new.type for new, old in outputs if new != old]
    single_elements = [str(type_) for type_ in types if math.prod(type_.shape) == 1]
    assert single_elements == ["tensor<ui32>"]  # `pair_count` is the only scalar of its dtype


def test_the_operations_of_a_step_do_not_depend_on_memory():
    def list_operations(memory, platform):
        program = Program(lower(functools.partial(solve, memory=memory), (40,), platform=platform))
        loop = program.loops[2 if platform == "cpu" else 1]  # a CPU has one around a small solve
        return [operation.name for operation in program.iterate_operations(loop)]

    operations = list_operations(3, "cuda")
    assert operations == list_operations(60, "cuda")
    assert operations.count("stablehlo.triangular_solve") == 2
    # The line search, the loop of one iteration around the update, and the two scans.
    assert list_operations(3, "cpu").count("stablehlo.while") == 4


@pytest.mark.parametrize(("count", "size", "memory"), [(160_000, 3, None), (16_000, 40, 7)])
def test_a_batch_runs_in_lockstep_and_is_compacted(count, size, memory):
    program = Program(lower(jax.vmap(functools.partial(solve, memory=memory)), (count, size)))
    loops = [loop for loop in program.loops[1:] if program.count_round_trips(loop) == 0]
    for width in (count, count // 16):
        loop = next(loop for loop in loops if (width, size) in get_shapes([loop]))
        # Each element writes its new s and y to its own slot, and nothing else.
        history = (width, memory, size)
        assert get_shapes(program.find(loop, "scatter")) == ([history] * 2 if memory else [])
        assert history not in get_shapes(program.find(loop, "select"))


@pytest.mark.parametrize(
    ("count", "has_accelerator", "memories"),
    [(16, True, [60]), (3200, True, [16, 32, 60]), (6400, False, [60])],
)
def test_a_large_batch_begins_with_a_truncated_history(
    monkeypatch, count, has_accelerator, memories
):
    monkeypatch.setattr(placement, "has_accelerator", lambda: has_accelerator)
    program = Program(lower(jax.vmap(functools.partial(solve, memory=60)), (count, 40)))
    shapes = get_shapes(program.find(program.main, "triangular_solve"))
    assert [shape[1] for shape in shapes if shape[0] == count][::2] == memories


def test_a_batch_is_split_by_the_memory_that_its_loss_needs():
    def solve_all(table, centers):
        def loss(x, center):
            return jnp.cosh((2 * table) @ (x - center)).sum()

        return jax.vmap(lambda center: jqn.lbfgs(loss, 0 * center, (center,)).params)(centers)

    # The whole batch would need 40 GB for one product. The shared table does not count.
    text = lower(solve_all, (10**6, 100), (10_000, 100)).as_text()
    shapes = re.findall(r"chlo\.cosh.* tensor<([\dx]+)xf32>$", text, re.M)
    width = max(math.prod(map(int, shape.split("x"))) for shape in shapes) // 10**6
    assert "x1000000x100xf32" not in text  # no element has a copy of the table
    assert 100 <= width <= 2**32 // (4 * 10**6)


def test_a_group_reserves_two_copies_of_the_history():
    program = Program(lower(jax.vmap(functools.partial(solve, memory=100)), (100_000, 100)))
    width = max(shape[0] for shape in get_shapes(program.find(program.main, "triangular_solve")))
    history_bytes = 3 * 100 * 100 * 4
    assert 2**32 / 3 < width * history_bytes <= 2**32 / 2


def find_precisions(lowered):
    """Those of the products with the matrix of `network_loss`, or with its kernel."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
    products = [line for line in lines if "tensor<13x5xf32>" in line or "convolution" in line]
    return {(re.findall("HIGHEST|HIGH", line) or ["DEFAULT"])[0] for line in products}


def network_loss(x, matrix, precision=None):
    def add_term(total, weight):
        features = jnp.matmul(matrix, weight * x, precision=precision)
        return total + jnp.cosh(jnp.convolve(features, jnp.ones(3), precision=precision)).sum(), ()

    return lax.scan(add_term, 0.0, jnp.arange(2.0))[0]


def fit_network(x, matrix, precision=None):
    return jqn.lbfgs(functools.partial(network_loss, precision=precision), x, (matrix,)).value


def test_products_have_the_highest_precision_except_on_a_cpu():
    lowered = lower(fit_network, (5,), (13, 5))
    assert find_precisions(lowered) == {"HIGHEST"}
    assert all("HIGHEST" in line for line in re.findall(r"\.dot_general.*", lowered.as_text()))
    assert "HIGHEST" not in lower(fit_network, (5,), (13, 5), platform="cpu").as_text()


def test_derivatives_of_a_solution_have_the_highest_precision():
    def get_solution(x, matrix):
        return jqn.lbfgs(network_loss, x, (matrix,)).params[0]

    assert find_precisions(lower(jax.grad(get_solution, 1), (5,), (13, 5))) == {"HIGHEST"}


def test_a_precision_that_the_user_sets_is_unchanged():
    fit_with_default = functools.partial(fit_network, precision="default")
    assert find_precisions(lower(fit_with_default, (5,), (13, 5))) == {"DEFAULT"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert find_precisions(lower(fit_network, (5,), (13, 5))) == {"HIGH"}


def test_optax_searches_at_the_precision_of_the_callers_gradient():
    def take_step(x, matrix):
        optimizer, loss = jqn.optax.lbfgs(), functools.partial(network_loss, matrix=matrix)
        value, grad = jax.value_and_grad(loss)(x)
        updates, _ = optimizer.update(
            grad, optimizer.init(x), x, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(x, updates)

    assert find_precisions(lower(take_step, (5,), (13, 5))) == {"DEFAULT"}
