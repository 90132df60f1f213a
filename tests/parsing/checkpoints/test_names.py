import pytest

from sidecar.parsing.checkpoints import names
from sidecar.parsing.checkpoints.mentions import mentions_in
from sidecar.parsing.lines.block import Block


@pytest.mark.parametrize(
    ("name", "step", "epoch", "number"),
    [
        ("epoch=1-step=200.ckpt", 200, 1, None),
        ("epoch=03-val_loss=0.25.ckpt", None, 3, None),
        ("global_step1500", 1500, None, None),
        ("iter_0000100", 100, None, None),
        ("ep2-ba500-rank0.pt", 500, 2, None),
        ("rl_model_4000_steps.zip", 4000, None, None),
        ("checkpoint-20", None, None, 20),
        ("resnet50_30.pth", None, None, 30),
        ("30.pdparams", None, None, 30),
        ("resnet50.pth", None, None, None),
        ("model_seed_42.pt", None, None, None),
        ("best_0.91.pt", None, None, None),
        ("last.ckpt", None, None, None),
    ],
)
def test_the_position_in_a_name(name, step, epoch, number):
    assert names.position_in(f"/runs/7/{name}") == (step, epoch, number)


@pytest.mark.parametrize(
    "path",
    ["/r/last.pt", "/data/model-3.pt", "/r/step100_loss0.32.pt", "/r/weights.npz", "/r/ckpt/7.pkl", "/r/checkpoint_9"],
)
def test_checkpoints(path):
    assert names.is_checkpoint_file(path)


@pytest.mark.parametrize(
    "path",
    [
        *("/r/predictions_epoch3.npy", "/r/x.npy", "/r/cache/0001.pt", "/r/train_features.pt", "/r/train.bin"),
        *("/r/pretrained/model.safetensors", "/r/hub/models--a--b/snapshots/1/model.safetensors", "/r/last.pt.tmp"),
    ],
)
def test_data_and_downloads_are_no_checkpoints(path):
    assert not names.is_checkpoint_file(path)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("[INFO|trainer.py:3993] >> Saving model checkpoint to /o/checkpoint-20", [("/o/checkpoint-20", False)]),
        ("Epoch 3: saving model to m.ckpt", [("m.ckpt", False)]),
        ("successfully saved checkpoint at iteration 100 to ../ckpt.", [("../ckpt", False)]),
        ("Restoring states from the checkpoint path at /o/epoch=1-step=9.ckpt", [("/o/epoch=1-step=9.ckpt", True)]),
        ("Saving shards: 3/4 [00:01<00:00, 2.5it/s]", []),
        ("Could not resume from /o/last.pt", []),
        ("Loading weights from /models/base.pt", []),
        ("Saved to s3://bucket/run/last.pt", []),
    ],
)
def test_the_paths_that_a_log_names(line, expected):
    found = mentions_in(Block("stdout", f"step 1\n{line}\n".encode()))
    assert [(mention.path, mention.resumed) for mention in found] == expected
