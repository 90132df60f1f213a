"""Loads words.toml, which says what each list is for."""

from pathlib import Path

import msgspec


class WordList(frozenset[str]):
    """Written in the file as one string."""


class Vocabulary(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    training: WordList
    validation: WordList
    loss_in_other_languages: WordList
    other_losses: WordList
    formulas: WordList
    detection_losses: WordList
    plain: WordList
    average: WordList
    total: WordList
    unsupervised: WordList
    bookkeeping: WordList
    setting_endings: WordList
    metrics: WordList
    step_names: tuple[WordList, ...]
    total_step_names: WordList
    epoch_names: tuple[WordList, ...]
    learning_rate_names: WordList
    short_grad_norm_names: WordList
    name_hints: WordList
    fillers: WordList
    other_phases: WordList
    not_before_a_counter: WordList
    prepositions: WordList
    training_bar: WordList
    log_prefix: WordList
    placeholder_loss: str
    run_summary_name: str
    samples: dict[str, tuple[str, ...]]


WORDS = msgspec.toml.decode(
    Path(__file__).with_suffix(".toml").read_bytes(), type=Vocabulary, dec_hook=lambda _, text: WordList(text.split())
)
