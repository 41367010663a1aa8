import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sr_jax import UserError
from sr_jax.runs import Run, checkpoints

WEIGHTS = {"kernel": np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)}


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, e, strict=True)


@pytest.mark.parametrize(
    "optimizer",
    [
        {},
        {
            "0": {},
            "1": {
                "count": np.int32(3),
                "mu": {"0": np.ones(2, jnp.bfloat16), "a/b": np.ones((), bool)},
            },
        },
    ],
)
def test_any_nested_state_comes_back(optimizer, tmp_path):
    state = {"params": WEIGHTS, "batch_stats": {}, "optimizer": optimizer, "step": np.int32(7)}
    checkpoints.save(Run(tmp_path).checkpoints, 1, state)
    assert_same_tree(checkpoints.restore(Run(tmp_path).checkpoints, 1), state)


@pytest.mark.parametrize(
    "name", ["exp [v2]", "a*b?c#d%20e", "é 数据 {x}", "x.orbax-checkpoint-tmp-1", "a:b\\c\n\udcff"]
)
def test_any_folder_name_works(name, tmp_path):
    folder = Run(tmp_path / name / "run").checkpoints
    for epoch in (1, 2):
        checkpoints.save(folder, epoch, WEIGHTS)
    checkpoints.prune(folder, {2})
    assert [path.name for path in folder.iterdir()] == ["2"]
    assert_same_tree(checkpoints.restore(folder, 2), WEIGHTS)


def test_a_flipped_bit_in_any_file_is_harmless_or_named(tmp_path):
    checkpoints.save(Run(tmp_path / "whole").checkpoints, 1, WEIGHTS)
    files = [
        file.relative_to(tmp_path / "whole")
        for file in (tmp_path / "whole").rglob("*")
        if file.is_file()
    ]
    messages = []
    for index, file in enumerate(files):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(index))
        content = bytearray((copy / file).read_bytes() or b"0")
        content[len(content) // 2] ^= 1
        (copy / file).write_bytes(content)
        try:
            assert_same_tree(checkpoints.restore(Run(copy).checkpoints, 1), WEIGHTS)
        except UserError as error:
            messages.append(
                str(error).startswith(f"The checkpoint {copy}/checkpoints/1 is damaged")
            )
    assert len(messages) >= 2
    assert all(messages)
