"""Settings for a whole process. The command line applies them. Importing the package never does."""

import contextlib
import ctypes
import importlib.util
import os
import platform
from pathlib import Path

import jax
import jax.monitoring

from sr_jax.errors import UserError
from sr_jax.runtime import storage

_DETERMINISTIC = ("--xla_gpu_deterministic_ops=true", "--xla_gpu_autotune_level=0")
_MAPPINGS = Path("/proc/self/maps")
_MOST_MAPPINGS = Path("/proc/sys/vm/max_map_count")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def configure() -> None:
    """Makes JAX faster in this process.

    Call it before JAX first computes. Environment variables take precedence.
    """
    if _has_only_a_cpu():
        _keep_freed_memory()
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_prefer_vector_width" not in flags and _has_avx512():
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()
    # If a library starts TensorFlow on a GPU, this stops it from reserving the GPU's memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _cache_compiled_programs()
    # On the calling thread, a CPU step reuses its last buffer. On JAX's own thread, the heap grows
    # to hold several.
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def use_only_the_cpu() -> None:
    """Stops JAX from opening a GPU or TPU, which a training run may be using.

    Call it before JAX first computes.
    """
    jax.config.update("jax_platforms", "cpu")


def make_deterministic() -> None:
    """Makes a GPU give the same bits on every run, as a CPU and a TPU always do.

    XLA then adds in a fixed order, and does not choose its kernels by timing them. That is slower,
    and lasts for the rest of the process. Call this before JAX first computes.

    Raises:
      UserError: if JAX has already started on a GPU without these settings. It reads them only
        once.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    # Of two flags with the same name, the later one counts.
    in_effect = {flag.partition("=")[0]: flag for flag in flags.split()}
    if set(_DETERMINISTIC) <= set(in_effect.values()):
        return
    if not _jax_has_started():
        os.environ["XLA_FLAGS"] = " ".join([flags, *_DETERMINISTIC]).strip()
    elif jax.default_backend() == "gpu":
        raise UserError(
            "It is too late to apply train.deterministic, because JAX has already started on the "
            "GPU in this process. Call sr_jax.runtime.process.make_deterministic() before "
            f"anything computes, or start Python with XLA_FLAGS='{' '.join(_DETERMINISTIC)}'."
        )


def make_room_for_programs() -> None:
    """Frees JAX's compiled programs once they take half of the memory mappings Linux allows.

    On a CPU, each model that is trained keeps about a thousand mappings, and the usual limit is
    65,530. Beyond it the compiler crashes, which would end a long sweep. A program that is still
    needed is compiled again.
    """
    with contextlib.suppress(OSError):  # Other systems have no such limit.
        if _MAPPINGS.read_bytes().count(b"\n") > int(_MOST_MAPPINGS.read_text()) // 2:
            jax.clear_caches()


def _jax_has_started() -> bool:
    """Whether JAX has started its devices.

    It has no public function for this, but it refuses to change the number of CPU devices once it
    has started.
    """
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _has_only_a_cpu() -> bool:
    """Whether JAX is kept to the CPU, or has no accelerator's plug-in.

    Asking JAX itself would start it.
    """
    platforms = jax.config.values["jax_platforms"]
    if platforms:
        return bool(platforms == "cpu")
    return not any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


def _keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse.

    XLA allocates and frees one large buffer in every CPU step. By default glibc returns it to the
    system each time, and the page faults that follow slow the step down. Unused memory is still
    returned whenever JAX has compiled a program, because a new program needs buffers of other
    sizes. Setting any `MALLOC_` variable turns all this off.
    """
    user_has_tuned_it = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not user_has_tuned_it:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        # A sweep trains on other threads than the main one. Each would get a heap of its own, and
        # such a heap never keeps a buffer of more than 64 MB.
        libc.mallopt(_M_ARENA_MAX, 1)

        def trim_after_compiling(event: str, duration_secs: float, **details: object) -> None:
            if event == "/jax/core/compile/backend_compile_duration":
                libc.malloc_trim(ctypes.c_size_t(0))

        jax.monitoring.register_event_duration_secs_listener(trim_after_compiling)


def _has_avx512() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512f" in cpuinfo.read_text()


def _cache_compiled_programs() -> None:
    folder = storage.writable_cache_folder("compiled")
    if folder:  # With a read-only home, every run compiles.
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
