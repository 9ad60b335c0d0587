"""Small programs in plain JAX, of which the argument names one."""

import subprocess
import sys
from importlib.machinery import SourceFileLoader

case = sys.argv[1]
if case == "parent":
    sys.exit(subprocess.call([sys.executable, __file__, "train"]))
if case == "renamed":  # as a later release might be
    load = SourceFileLoader.get_code
    SourceFileLoader.get_code = lambda self, name: (
        compile(self.get_source(name).replace("_run_python_pjit", "_run"), self.path, "exec")
        if name == "jax._src.pjit"
        else load(self, name)
    )

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax.extend.core import Primitive  # noqa: E402
from jax.interpreters import mlir  # noqa: E402

x = jnp.asarray(np.linspace(-1, 1, 64, dtype=np.float32))

if case in ("lowering", "sound_lowering"):
    halve = Primitive("halve")
    halve.def_impl(lambda x: x / 2)
    halve.def_abstract_eval(lambda x: x)
    divisor = 2.01 if case == "lowering" else 2
    mlir.register_lowering(halve, mlir.lower_fun(lambda x: x / divisor, multiple_results=False))

    @jax.jit
    def model(x):
        return jnp.tanh(halve.bind(x))

    print(float(model(x)[0]))  # the compiled call
elif case == "fast_math":
    options = {"xla_cpu_enable_fast_math": True, "xla_cpu_fast_math_honor_nans": False}

    def root_or_zero(x):
        root = jnp.sqrt(x)
        return jnp.where(jnp.isnan(root), 0, root)

    on_the_cpu = jax.device_put(x, jax.devices("cpu")[0])
    print(np.isnan(jax.jit(root_or_zero, compiler_options=options)(on_the_cpu)).any())
elif case == "nan":

    @jax.jit
    def model(x):
        scores = jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))
        return jnp.log(scores + x)  # makes the NaN

    model(x + 2), model(x), print("went on")
elif case in ("steps", "loop"):

    def model(x):
        return jnp.tanh(jnp.cumsum(x) * x) + x

    if case == "loop":
        jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, each: model(each), x).argmax())(x)
    for _ in range(3 * (case == "steps")):
        x = jax.jit(model)(x)
elif case.startswith("train"):

    def step(params, x):
        gradients = jax.grad(lambda params: jnp.tanh(params["w"] * x + params["b"]).sum())(params)
        norm = jnp.sqrt(sum((each**2).sum() for each in gradients.values()))
        gradients = jax.tree.map(lambda each: each * jnp.minimum(1, 2 / norm), gradients)
        return jax.tree.map(lambda each, gradient: each - 0.1 * gradient, params, gradients)

    params = {"w": x + 0, "b": x * x}
    for _ in range(3):
        params = (step if case == "train_eager" else jax.jit(step))(params, x)
else:
    print((x + 1).max())
