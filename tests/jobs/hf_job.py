"""Hugging Face's Trainer on a tiny BERT regressor. Nothing is downloaded."""

import common
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments


class Tokens(common.Samples):
    def __getitem__(self, index):
        features, target = super().__getitem__(index)
        return {"input_ids": torch.tensor(features * 8 + 32).clamp(0, 63).long(), "labels": torch.tensor(target[0])}


class Chores(TrainerCallback):
    def on_step_begin(self, _, state, control, **__):
        common.housekeeping(args, state.global_step + 1)


class InOrder(Trainer):
    def _get_train_sampler(self, *_, **__):
        return torch.utils.data.SequentialSampler(self.train_dataset)


if __name__ == "__main__":
    args = common.parse(log_every=5, save_every=20, keep=2, resume="", nan_filter=1, clip=1.0)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=64,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
        num_labels=1,
    )
    training = TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=common.BATCH,
        learning_rate=1e-3,
        use_cpu=True,
        logging_steps=args.log_every,
        save_steps=args.save_every,
        save_total_limit=args.keep,
        report_to=["tensorboard"],
        max_grad_norm=args.clip,
        dataloader_num_workers=args.workers,
        logging_nan_inf_filter=bool(args.nan_filter),
    )
    trainer = InOrder(BertForSequenceClassification(config), training, train_dataset=Tokens(args), callbacks=[Chores()])
    trainer.train(resume_from_checkpoint=args.resume or None)
