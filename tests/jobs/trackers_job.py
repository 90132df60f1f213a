"""Logs one run with wandb (offline), MLflow's SQLite store and its file store. The loss is NaN from step 30."""

import math
import os

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CACHE_DIR": os.path.abspath(".cache"),
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}

import mlflow
import wandb

LOSSES = {step: 2 / step if step < 30 else math.nan for step in range(1, 41)}

with wandb.init(settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True)) as run:
    for step, loss in LOSSES.items():
        note = "x" * (70_000 if step == 10 else 1000)  # so that records cross the ends of blocks
        run.log({"loss": loss, "terms": {"box_loss": 1 / step}, "trainer/global_step": step, "note": note})
        if step % 10 == 0:
            run.log({"val_loss": math.inf, "loss_histogram": wandb.Histogram([1, 2], num_bins=1)})

for store in ("sqlite:///mlflow.db", "file:mlruns"):
    client = mlflow.MlflowClient(store)
    run_id = client.create_run("0").info.run_id
    for step, loss in LOSSES.items():
        client.log_metric(run_id, "loss", loss, step=step)
        client.log_metric(run_id, "terms/box_loss", 1 / step, step=step)
    client.log_metric(run_id, "val_loss", math.inf, step=0)
    client.set_terminated(run_id)
