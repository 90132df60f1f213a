import os

import pytest

from sidecar.sources.checkpoints.check import check
from sidecar.sources.checkpoints.saved import checkpoints_under, may_be_checkpoint
from tests.checkpoints import save

TRAINER = "config.json model.safetensors optimizer.pt rng_state_11.pth training_args.bin trainer_state.json"
DEEPSPEED = (
    "mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_optim_states.pt zero_pp_rank_1_mp_rank_00_optim_states.pt"
)


def inside(folder, files):
    return [f"{folder}/{name}" for name in files.split()]


def found_in(folder, files):
    for name in files:
        save(folder / name)
        if name.endswith(".json"):
            (folder / name).write_text("{}")
    return {os.path.relpath(one.path, folder): one for one in checkpoints_under(str(folder), may_be_checkpoint)[0]}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([*inside("checkpoint-20", TRAINER), *inside("checkpoint-20/global_step20", DEEPSPEED)], {"checkpoint-20": 9}),
        (
            [*inside("checkpoint-9", TRAINER), "model.safetensors", "config.json", "log.txt"],
            {".": 2, "checkpoint-9": 6},
        ),
        (inside("adapter", "adapter_config.json adapter_model.safetensors README.md"), {"adapter": 2}),
        (inside("my_tag", DEEPSPEED), {"my_tag": 3}),
        ([f"iter_0000100/mp_rank_0{rank}/model_optim_rng.pt" for rank in (0, 1)], {"iter_0000100": 2}),
        (["epoch=1-step=200.ckpt", "last.ckpt"], {"epoch=1-step=200.ckpt": 1, "last.ckpt": 1}),
        (inside("last.ckpt/checkpoint", DEEPSPEED), {"last.ckpt": 3}),
        (["3.pdparams", "3.pdopt", "4.pdparams"], {"3.pdparams": 2, "4.pdparams": 1}),
        (["model-10.pt", "optimizer-10.pt", "optimizer-5.pt"], {"model-10.pt": 2}),
        (["ckpt-10-rank0.pt", "ckpt-10-rank1.pt"], {"ckpt-10-rank0.pt": 2}),
        (["ckpt-5.index", "ckpt-5.data-00000-of-00001"], {"ckpt-5": 2}),
        (["100/_CHECKPOINT_METADATA", "100/default/d/3f"], {"100": 2}),
        (["step1/out/best.pt", "step1/out/last.pt"], {"step1/out/best.pt": 1, "step1/out/last.pt": 1}),
        (["ckpt_2/model-10.pt", "ckpt_2/model-20.pt"], {"ckpt_2/model-10.pt": 1, "ckpt_2/model-20.pt": 1}),
    ],
)
def test_files_that_belong_together_are_one_checkpoint(tmp_path, files, expected):
    assert {path: len(one.files) for path, one in found_in(tmp_path, files).items()} == expected


def test_a_link_stands_for_its_target(tmp_path):
    (tmp_path / "latest").symlink_to("checkpoint-20")
    (tmp_path / "last.ckpt").symlink_to("epoch=1.ckpt")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "broken.pt").symlink_to("nothing")
    assert [*found_in(tmp_path, ["checkpoint-20/model.safetensors", "epoch=1.ckpt"])] == [
        "checkpoint-20",
        "epoch=1.ckpt",
    ]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (inside("checkpoint-20", TRAINER)[:-1], "trainer_state.json is missing"),
        (inside("tmp-checkpoint-20", TRAINER), "temporary name"),
        ([*inside("global_step1", DEEPSPEED), *inside("global_step2", DEEPSPEED)[:-1]], "zero_pp_rank_1"),
        (["1.pdparams", "1.pdopt", "2.pdparams"], "1.pdopt"),
    ],
)
def test_a_save_that_stopped_between_two_files_is_incomplete(tmp_path, files, reason):
    *earlier, last = map(check, found_in(tmp_path, files).values())
    assert last.state == "incomplete" and reason in last.reason
    assert all(result.state == "good" for result in earlier)
