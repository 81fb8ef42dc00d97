"""All that a job reads, opened and checked before any work."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from pgolf.data.shards import TokenStream
from pgolf.errors import require
from pgolf.formats.checkpoint import Checkpoint, check_vocabulary, checksum, fill, outline
from pgolf.model.checks import check_parts
from pgolf.model.language_model import LanguageModel
from pgolf.pipeline.config import Config
from pgolf.pipeline.parent import inherited_weights
from pgolf.scoring.score import Validation
from pgolf.system import ranks
from pgolf.system.files import fingerprint
from pgolf.system.progress import log

_OPEN_VOCABULARY = 1024  # pieces of a trained tokenizer, where the model leaves the number open
_SAMPLES = 256


class Inputs(NamedTuple):
    checkpoint: Checkpoint  # before training, its model is an outline
    text: Validation
    tokens: TokenStream | None  # for training and for calibration
    fingerprint: str  # by which a later attempt knows the run
    inherited: dict[str, Tensor] | None = None  # the weights that training starts from


def prepare(config: Config, stored: Checkpoint | None, parent: Checkpoint | None = None) -> Inputs:
    """Without a `stored` checkpoint, the job trains one, from the weights of `parent` if there is one."""
    require(config.eval, "eval is not set")
    checkpoint = reconfigured(stored, config) if stored else _untrained(config, parent)
    inherited = inherited_weights(parent.model, checkpoint.model) if parent else None
    tokenizer = checkpoint.tokenizer
    assert tokenizer and config.eval
    reads_training_text = stored is None or (config.quant and config.quant.reads_training_text)
    if reads_training_text:
        config.data.check_splits(config.cache)
    text = Validation.read(config.data.tokens("val", tokenizer, config.cache), tokenizer, config.eval.max_docs)
    tokens = config.data.tokens("train", tokenizer, config.cache) if reads_training_text else None

    schedule = replace(config.train, log_every=1, save_seconds=None, val_every=None)  # none can change the weights
    weights = checksum("", checkpoint.model.state_dict()) if stored else (config.seed, schedule)
    if inherited:
        weights = fingerprint(weights, checksum("", inherited))
    texts = tokenizer.sha256, text.input_fingerprint, _sample(tokens) if tokens else None
    return Inputs(checkpoint, text, tokens, fingerprint(checkpoint.model.architecture, weights, *texts), inherited)


def check_training(config: Config, ranks: int) -> LanguageModel:
    """All checks that need no data, since tokenizing can take minutes. Returns the model's outline."""
    require(config.optim, "optim is not set")
    require(config.eval, "eval is not set")
    config.train.rows(ranks)
    config.train.check_model(config.model)
    model = outline(replace(config.model, vocab_size=config.model.vocab_size or _OPEN_VOCABULARY))
    _check_components(config, model)
    for warning in check_parts(model, config.runtime):
        log.warning(warning)
    return model


def reconfigured(stored: Checkpoint, config: Config) -> Checkpoint:
    """The stored weights in the config's model, which may differ in what has no weights, such as the soft cap."""
    vocab_size = config.model.vocab_size or stored.model.architecture.vocab_size
    model = fill(outline(replace(config.model, vocab_size=vocab_size)), stored.model.state_dict())
    _check_components(config, model)
    return replace(stored, model=model, data=config.data, window=config.train.window)


def _untrained(config: Config, parent: Checkpoint | None) -> Checkpoint:
    pieces = check_training(config, ranks.world_size()).embed.num_embeddings
    config.data.check_splits(config.cache)
    tokenizer = parent.tokenizer if parent else config.data.load_tokenizer(pieces, config.cache)
    assert tokenizer
    check_vocabulary(config.model, tokenizer)
    model = outline(replace(config.model, vocab_size=config.model.vocab_size or tokenizer.size))
    return Checkpoint(model, config.data, config.train.window, tokenizer.sha256, tokenizer)


def _check_components(config: Config, model: LanguageModel) -> None:
    if config.quant:
        config.quant.check_model(model)
    if config.ttt and config.eval:
        config.ttt.check_with(model, config.eval)
    model.kernel_names(config.runtime)


def _sample(tokens: TokenStream) -> bytes:
    """Enough to tell two streams apart, where hashing billions of tokens would take a minute."""
    starts = (part * len(tokens) // _SAMPLES for part in range(_SAMPLES))
    return b"".join([str(len(tokens)).encode(), *(tokens.read(start, 1024).tobytes() for start in starts)])
