"""The changes that make Horovod's last release build today and accept stateful compressors."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """Replaces the one occurrence of `old` in a file, or the whole file if `old` is None."""

    path: str
    old: str | None
    new: str

    def apply(self, root: Path) -> None:
        file = root / self.path
        text = file.read_text(encoding="utf-8")
        old = text if self.old is None else self.old
        if text.count(old) != 1:
            raise RuntimeError(f"{self.path} holds {old!r} {text.count(old)} times, not once")
        file.write_text(text.replace(old, self.new), encoding="utf-8")


def _insert(path: str, code: str, *, before: str) -> Edit:
    return Edit(path, before, code.lstrip("\n") + before)


_TO_COMPILE = (
    # Gloo defines kDefaultTimeout twice unless it and its callers all use C++17 or later.
    Edit("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
    Edit("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++17"),
    Edit("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    Edit("horovod/common/ops/cuda/CMakeLists.txt", "CUDA_STANDARD 11", "CUDA_STANDARD 17"),
    # These GPU-XLA ops need headers that TensorFlow no longer ships.
    Edit("horovod/tensorflow/xla_mpi_ops.cc", None, ""),
    Edit("setup.py", "'RelWithDebInfo'", "'Release'"),
)

# A plain compressor sees no name and no optimizer, so it cannot keep a residual.
_TO_HAND_OVER = (
    _insert(
        "horovod/torch/optimizer.py",
        """
    if hasattr(compression, 'wrap_optimizer'):
        return compression.wrap_optimizer(
            optimizer, named_parameters=named_parameters,
            backward_passes_per_step=backward_passes_per_step, op=op,
            gradient_predivide_factor=gradient_predivide_factor, num_groups=num_groups,
            groups=groups, sparse_as_dense=sparse_as_dense, process_set=process_set)
""",
        before="    # We dynamically create a new class",
    ),
    _insert(
        "horovod/torch/mpi_ops.py",
        """
    if hasattr(compression, 'allreduce'):
        return compression.allreduce(
            tensor, average=average, name=name, op=op, prescale_factor=prescale_factor,
            postscale_factor=postscale_factor, process_set=process_set)
""",
        before="    tensor_compressed, ctx = compression.compress(tensor)\n"
        "    summed_tensor_compressed = HorovodAllreduce.apply(",
    ),
    _insert(
        "horovod/torch/functions.py",
        """
    if hasattr(optimizer, 'broadcast_state'):
        return optimizer.broadcast_state(root_rank)
""",
        before="    from horovod.torch.optimizer import DistributedOptimizer\n",
    ),
    _insert(
        "horovod/_keras/__init__.py",
        """
    if hasattr(compression, 'wrap_optimizer'):
        return compression.wrap_optimizer(
            optimizer, name=name, device_dense=device_dense, device_sparse=device_sparse,
            sparse_as_dense=sparse_as_dense, gradient_predivide_factor=gradient_predivide_factor,
            op=op, backward_passes_per_step=backward_passes_per_step,
            average_aggregated_gradients=average_aggregated_gradients, groups=groups,
            process_set=process_set, scale_local_gradients=scale_local_gradients)
    if hasattr(optimizer, 'stateless_apply'):
        raise RuntimeError(
            "Horovod's DistributedOptimizer never averages gradients under Keras 3. "
            "Use `import hvd_dgc.keras as hvd`.")
""",
        before="    class _DistributedOptimizer(",
    ),
    _insert(
        "horovod/_keras/callbacks.py",
        """
    def on_train_begin(self, logs=None):
        optimizer = getattr(self.model.optimizer, 'inner_optimizer', self.model.optimizer)
        if hasattr(optimizer, 'broadcast_before_first_step'):
            optimizer.broadcast_before_first_step(self.model, self.root_rank)
            self.broadcast_done = True

""",
        before="    def register_local_var(self, var):",
    ),
)

_TORCH_OPS = "horovod/torch/mpi_ops_v2.cc"
_TO_ALLOW_TWO_LEVELS = (
    # Process sets forgot the network interface, and listened wherever the host's name resolves.
    _insert(
        "horovod/common/gloo/gloo_context.cc",
        "  gloo_iface_ = global_context.gloo_iface_;\n",
        before="  assert(global_context.IsEnabled());\n",
    ),
    # Unnamed collectives were numbered among all, of which a host's ranks make unequally many.
    _insert(_TORCH_OPS, "static std::atomic<int> unnamed{0};\n", before="static HandleManager "),
    _insert(_TORCH_OPS, "  unnamed = 0;\n", before="  handle_manager.Reset();\n"),
    Edit(
        _TORCH_OPS, '".noname." + std::to_string(handle)', '".noname." + std::to_string(++unnamed)'
    ),
    # Allows later process sets where several hosts have several ranks. All ranks decide alike.
    _insert(
        "horovod/common/basics.py",
        """
        sizes = [int(os.environ.get('HOROVOD_%sSIZE' % x, 1)) for x in ('', 'LOCAL_', 'CROSS_')]
        if max(sizes[1:]) < sizes[0] and os.environ.get('HOROVOD_ELASTIC') != '1':
            os.environ.setdefault('HOROVOD_DYNAMIC_PROCESS_SETS', '1')
""",
        before="        atexit.register(self.shutdown)\n",
    ),
)

_TO_START_SOONER = (
    # horovodrun spent seconds importing a framework to ask for Gloo, which every recipe includes.
    Edit(
        "horovod/common/util.py",
        "def gloo_built(verbose=False):\n",
        "def gloo_built(verbose=False):\n    return True\n",
    ),
)

EDITS = _TO_COMPILE + _TO_HAND_OVER + _TO_ALLOW_TWO_LEVELS + _TO_START_SOONER
