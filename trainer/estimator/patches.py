"""Every change that the trainer makes to TensorFlow and to Estimator, for a program's sake."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.checkpoint import checkpoint_management
from tensorflow.python.util import deprecation, tf_export

from trainer.base import tf_private
from trainer.estimator.capture import Pairs, Recorder
from trainer.estimator.evaluator import evaluate_until_over
from trainer.estimator.private import Behavior, Estimator, Hook, Listener
from trainer.estimator.refusal import here, refusal
from trainer.estimator.task import Task, ending_on_error
from trainer.estimator.training import Request

v1 = tf.compat.v1
Method = Callable[..., object]
_PACKAGE = "tensorflow_estimator.python.estimator"
_OLD_PACKAGE = "tensorflow.python.estimator"
_TPU_MODULES = ("session_support", "tpu_embedding", "tpu_embedding_gradient")


def is_installed() -> bool:
    return "estimator" in vars(tf)


def install(task: Task) -> None:
    # Every name of Estimator's would say that it is deprecated.
    deprecation._PRINT_DEPRECATION_WARNINGS = False
    _restore_what_estimator_imports()
    _restore_names()
    _patch_optimizers()
    _patch_estimator(task)
    _patch_train_and_evaluate(task)
    _refuse_other_clusters(task)
    _note_looks(task)


def _restore_what_estimator_imports() -> None:
    """Supplies the parts of TensorFlow 2.15 that are gone. They served TPUs and strategies."""
    tf_export.ESTIMATOR_API_NAME = "estimator"
    for attributes, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        names = (f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}")
        attributes["estimator"] = tf_export._Attributes(*names)
    for name in _TPU_MODULES:
        _supply(f"tensorflow.python.tpu.{name}").__getattr__ = _absent  # type: ignore[method-assign]
    vars(_supply("tensorflow.python.distribute.estimator_training")).update(
        init_run_config=lambda config, given: config._init_distributed_setting_from_environment_var(
            given
        ),
        should_run_distribute_coordinator=lambda config: False,
    )


def _supply(name: str, module: types.ModuleType | None = None) -> types.ModuleType:
    parent, _, child = name.rpartition(".")
    sys.modules[name] = module = module or types.ModuleType(name)
    setattr(importlib.import_module(parent), child, module)
    return module


def _absent(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})


def _restore_names() -> None:
    """Brings back `tf.estimator`, in each of the ways that a program may reach it."""
    tf_private.enable_v1_layers()
    old, new = (importlib.import_module(f"{_PACKAGE}.api.{v}.estimator") for v in ("_v1", "_v2"))
    for module, api in ((tf, new), (tf.compat.v2, new), (tf.compat.v1, old)):
        module.estimator = api
    roots = {"tensorflow": new, "tensorflow.compat.v2": new, "tensorflow.compat.v1": old}
    aliases = {f"{root}.estimator": api.__name__ for root, api in roots.items()}
    sys.meta_path.insert(0, _Aliases({**aliases, _OLD_PACKAGE: _PACKAGE}))
    for root, api in roots.items():
        importlib.import_module(root).estimator = api  # type: ignore[attr-defined]


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports some packages, and their modules, under other names too."""

    def __init__(self, packages: dict[str, str]) -> None:
        self._packages = packages

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        for alias, package in self._packages.items():
            if f"{name}.".startswith(f"{alias}."):
                real = package + name.removeprefix(alias)
                return importlib.machinery.ModuleSpec(name, self, loader_state=real)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def _patch_optimizers() -> None:
    """Has every optimizer, of any class made then or later, show the trainer its gradients."""
    keras = importlib.import_module("tf_keras.src.optimizers.optimizer")
    for base in (v1.train.Optimizer, tf.keras.optimizers.legacy.Optimizer, keras._BaseOptimizer):
        _record_gradients(base)
        base.__init_subclass__ = classmethod(lambda kind, **_: _record_gradients(kind))
    # The variables are always resource variables here, and these methods do the same with them.
    v1.train.Optimizer._resource_apply_dense = lambda self, *pair: self._apply_dense(*pair)
    v1.train.Optimizer._resource_apply_sparse = lambda self, values, variable, rows: (
        self._apply_sparse(tf.IndexedSlices(values, rows, tf.shape(variable)), variable)
    )
    kind = v1.train.SyncReplicasOptimizer
    kind.apply_gradients = _apply_together
    kind.make_session_run_hook = lambda *arguments, **keywords: v1.train.SessionRunHook()
    kind.get_init_tokens_op = lambda *arguments, **keywords: tf.no_op()


def _record_gradients(kind: type[object]) -> None:
    for subclass in kind.__subclasses__():
        _record_gradients(subclass)
    original = vars(kind).get("apply_gradients")
    if original:

        @functools.wraps(original)
        def apply_gradients(
            self: object, grads_and_vars: Pairs, *rest: object, **named: object
        ) -> object:
            recorder = Recorder.current()
            if not recorder:
                return original(self, grads_and_vars, *rest, **named)
            with recorder.applying(grads_and_vars) as marked:
                return original(self, marked, *rest, **named)

        kind.apply_gradients = apply_gradients  # type: ignore[attr-defined]


def _apply_together(
    self: tf.compat.v1.train.SyncReplicasOptimizer,
    grads_and_vars: Pairs,
    global_step: tf.Variable | None = None,
    name: str | None = None,
) -> tf.Operation:
    """The trainer takes the mean of the replicas' gradients, so this only applies it."""
    if recorder := Recorder.current():
        recorder.replicas = self._replicas_to_aggregate
    update = self._opt.apply_gradients(grads_and_vars, global_step, name)
    if self._variable_averages is None:
        return update
    with tf.control_dependencies([update]), v1.name_scope(""):
        return self._variable_averages.apply(self._variables_to_average)


def _patch_estimator(task: Task) -> None:
    module = importlib.import_module(f"{_PACKAGE}.estimator")
    kind, configure = module.Estimator, module.maybe_overwrite_model_dir_and_session_config
    # Evaluation and prediction run in this process, on a checkpoint.
    tf.estimator.RunConfig.master = property(lambda self: "")

    def with_folder(config: "tf.estimator.RunConfig | None", model_dir: str | None) -> object:
        config = config or tf.estimator.RunConfig()
        given = model_dir or getattr(config, "model_dir", None)
        with ending_on_error():
            folder = task.model_dir(given and tf.compat.path_to_str(given))
            return configure(_without_strategy(config), model_dir if given else folder)

    def train(
        self: Estimator,
        input_fn: object,
        hooks: Sequence[Hook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Sequence[Listener] | None = None,
    ) -> Estimator:
        task.train(_request(self, input_fn, hooks, steps, max_steps, saving_listeners))
        return self

    def predict(self: Estimator, input_fn: object, *rest: object, **named: object) -> object:
        if len(rest) < 3 and not named.get("checkpoint_path"):
            named["checkpoint_path"] = task.checkpoint_then(self)
        return original_predict(self, input_fn, *rest, **named)

    original_predict = kind.predict
    vars(module).update(maybe_overwrite_model_dir_and_session_config=with_folder)
    kind.train = functools.wraps(kind.train)(train)
    kind.predict = functools.wraps(kind.predict)(predict)
    for name in ("evaluate", "_export_all_saved_models"):
        setattr(kind, name, _remembered(task, getattr(kind, name)))
    # The other format names the variables by their places in the Keras model.
    keras = importlib.import_module(f"{_PACKAGE}.keras_lib")
    convert = keras.model_to_estimator
    vars(keras)["model_to_estimator"] = lambda *given, **named: convert(
        *given, **{**named, "checkpoint_format": "saver"}
    )


def _request(
    estimator: Estimator,
    input_fn: object,
    hooks: Sequence[Hook] | None,
    steps: int | None,
    max_steps: int | None,
    listeners: Sequence[Listener] | None,
) -> Request:
    module = importlib.import_module(f"{_PACKAGE}.estimator")
    targets = [int(each) for each in (steps, max_steps) if each is not None]
    if len(targets) > 1 or min(targets, default=1) <= 0:
        raise ValueError(f"steps is {steps} and max_steps {max_steps}. Give at most one, above 0.")
    return Request(
        estimator,
        input_fn,
        module._check_hooks_type(hooks),
        module._check_listeners_type(listeners),
        None if steps is None else targets[0],
        None if max_steps is None else targets[0],
        Behavior.current(),
    )


def _without_strategy(config: "tf.estimator.RunConfig") -> "tf.estimator.RunConfig":
    """A strategy that has one replica in each step computes what none does."""
    strategies = [getattr(config, name, None) for name in ("train_distribute", "eval_distribute")]
    for strategy in filter(None, strategies):
        if strategy.num_replicas_in_sync > 1:
            raise _strategy_refusal(type(strategy).__name__)
    return (
        config.replace(train_distribute=None, eval_distribute=None) if any(strategies) else config
    )


def _strategy_refusal(name: str) -> Exception:
    return refusal(
        here(),
        f"a {name} with several replicas",
        "Remove it, and run a worker for each replica with Trainer.mode = 'allreduce' or 'sync', "
        "which take the mean of their gradients.",
    )


def _remembered(task: Task, original: Method) -> Method:
    @functools.wraps(original)
    def call(self: Estimator, *rest: object, **named: object) -> object:
        what = f"{original.__name__} {named.get('name')} {named.get('checkpoint_path')}"
        with ending_on_error():
            return task.remembered(self, what, lambda: original(self, *rest, **named))

    return call


def _patch_train_and_evaluate(task: Task) -> None:
    training = importlib.import_module(f"{_PACKAGE}.training")

    def run(self: "training._TrainingExecutor") -> object:  # type: ignore[name-defined]
        estimator, spec, eval_spec = self._estimator, self._train_spec, self._eval_spec
        evaluator = self._Evaluator(estimator, eval_spec, spec.max_steps)
        listener = training._NewCheckpointListenerForEvaluate(
            evaluator, eval_spec.throttle_secs, self._continuous_eval_listener
        )
        is_alone = not task.topology.addresses or (task.is_made and not task.has_evaluator)
        evaluates = task.topology.is_master and (is_alone or estimator.config.task_type == "master")
        listeners = [*spec.saving_listeners, *([listener] if evaluates else [])]
        hooks = [*spec.hooks, *self._train_hooks]
        request = _request(estimator, spec.input_fn, hooks, None, spec.max_steps, listeners)

        def evaluate() -> tuple["training._EvalResult", object]:  # type: ignore[name-defined]
            with request.behavior.in_force():
                return evaluator.evaluate_and_export()  # type: ignore[no-any-return]

        was_done = task.train(
            request, functools.partial(evaluate_until_over, estimator, eval_spec, evaluate)
        )

        def results() -> object:
            heard = listener.eval_result, listener.export_results
            found, exports = evaluate() if was_done else heard
            return (found and found.metrics), exports

        return task.remembered(estimator, "train_and_evaluate", results) if is_alone else None

    training._TrainingExecutor.run = run


def _refuse_other_clusters(task: Task) -> None:
    """A server of the program's own would take the port of the trainer's."""
    server, strategy = tf.distribute.Server, tf.distribute.MultiWorkerMirroredStrategy

    def guarded(original: Method, error: Callable[[], Exception]) -> Method:
        @functools.wraps(original)
        def construct(*arguments: object, **named: object) -> object:
            if task.topology.is_distributed and not task.is_in_job:
                with ending_on_error():
                    raise error()
            return original(*arguments, **named)

        return construct

    remedy = "Remove it, and have every task call `train` or `train_and_evaluate`."
    server.__init__ = guarded(server.__init__, lambda: refusal(here(), "a tf.train.Server", remedy))
    for kind in (strategy, v1.distribute.experimental.MultiWorkerMirroredStrategy):
        kind.__init__ = guarded(kind.__init__, lambda: _strategy_refusal(strategy.__name__))


def _note_looks(task: Task) -> None:
    """Every way to a folder's newest checkpoint, or to a value in that, passes here."""
    original = checkpoint_management.get_checkpoint_state

    @functools.wraps(original)
    def get_checkpoint_state(checkpoint_dir: str, latest_filename: str | None = None) -> object:
        task.note_look(tf.compat.path_to_str(checkpoint_dir))
        return original(checkpoint_dir, latest_filename)

    for module in (checkpoint_management, tf.train, v1.train):
        module.get_checkpoint_state = get_checkpoint_state
