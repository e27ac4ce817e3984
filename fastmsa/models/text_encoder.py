"""A Hugging Face text encoder that never computes padding."""

import contextlib
import inspect
import os
from collections.abc import Iterator, Sequence
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.models.bert_layers import run_layers

# These share BERT's layers. RoBERTa's relatives differ only in how they number positions.
_ROBERTA_FAMILY = {"roberta", "xlm-roberta", "camembert"}
_PACKED_FAMILIES = {"bert", *_ROBERTA_FAMILY}


class TextEncoder(nn.Module):
    """Turns token ids into features with a pretrained encoder.

    For the BERT and RoBERTa families, a batch's real tokens are packed into one matrix and only
    those rows are computed. Outputs and gradients equal the padded model's on real tokens. Other
    encoders run padded. Like any Hugging Face model, it starts in evaluation mode.

    Args:
        name_or_folder: A model's name on the Hugging Face Hub, or a folder that holds one.
        backend: "auto", "triton" or "reference", for the layers.
        pretrained: If false, the weights are random and the network is not used. That restores
            a folder written by `save`, ready for `load_state_dict`.

    Attributes:
        model: The Hugging Face model, without its pooler. It can still be called padded.
        packed: Whether padding is skipped.
        max_tokens: The longest text that the model has positions for.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        backend: str = "auto",
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        self.name = os.fspath(name_or_folder)
        self.backend = backend
        self.config, self.tokenizer, self.model = _load(self.name, pretrained)
        config = self.config
        self.hidden_size: int = config.hidden_size
        self.pad_id: int = getattr(config, "pad_token_id", None) or 0
        self.packed = config.model_type in _PACKED_FAMILIES and not config.is_decoder
        self.max_tokens: int = self.tokenizer.model_max_length
        if (positions := getattr(config, "max_position_embeddings", -1)) > 0:
            reserved = self.pad_id + 1 if config.model_type in _ROBERTA_FAMILY else 0
            limit = positions - reserved
            self.max_tokens = limit if self.packed else min(limit, self.max_tokens)
        self.eval()

    def tokenize(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        """Returns each text's ids, unpadded and cut to `max_length` with the special tokens.

        A text with no lower-case letter is lower-cased: MOSI's transcripts are all capitals,
        which a cased vocabulary would split into fragments.
        """
        if isinstance(texts, str):
            raise InputError("texts must be a list of strings, not one string")
        # transformers makes up a vocabulary of special tokens when a folder has no tokenizer.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InputError(f"the text encoder {self.name!r} has no tokenizer files")
        special = self.tokenizer.num_special_tokens_to_add()
        if max_length <= special:
            raise InputError(
                f"max_length must be over {special}, the count of special tokens, got {max_length}"
            )
        cased = [text if any(map(str.islower, text)) else text.lower() for text in texts]
        if not cased:
            return []
        limit = min(max_length, self.max_tokens)
        return self.tokenizer(cased, truncation=True, max_length=limit)["input_ids"]

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, *, capacity: int | None = None
    ) -> Tensor:
        """Encodes a batch.

        Args:
            input_ids: (B, L) token ids.
            attention_mask: (B, L), boolean or 0/1, true for a real token. It may have holes,
                padding on either side, and rows with no real token.
            capacity: How many packed rows to compute, at least the count of real tokens. It
                makes every shape static, so that the host never waits for a GPU.

        Returns:
            (B, L, hidden_size), zero at padded positions.
        """
        if input_ids.ndim != 2 or attention_mask.shape != input_ids.shape:
            raise InputError(
                "input_ids and attention_mask must both have the shape (batch, length), got "
                f"{tuple(input_ids.shape)} and {tuple(attention_mask.shape)}"
            )
        if input_ids.shape[1] > self.max_tokens:
            raise InputError(
                f"input_ids has {input_ids.shape[1]} positions, and the text encoder "
                f"{self.name!r} takes at most {self.max_tokens}"
            )
        mask = attention_mask.bool()
        if input_ids.numel() == 0:
            return self.model.get_input_embeddings()(input_ids).new_zeros(
                *input_ids.shape, self.hidden_size
            )
        if self.packed:
            return self._forward_packed(input_ids, mask, capacity)
        # A softmax over no key is NaN in some encoders, so an empty row attends to its padding.
        visible = mask | ~mask.any(1, keepdim=True)
        output = self.model(
            input_ids=input_ids.where(mask, self.pad_id), attention_mask=visible.long()
        )
        return output.last_hidden_state.where(mask[..., None], 0)

    def _forward_packed(self, input_ids: Tensor, mask: Tensor, capacity: int | None) -> Tensor:
        batch, length = input_ids.shape
        seen = mask.flatten().cumsum(0)
        rows = _packed_rows(seen[-1], capacity)
        offsets = nn.functional.pad(seen[length - 1 :: length], (1, 0))
        # Each packed row's place in the flattened batch. Spare rows point one past its end.
        places = torch.searchsorted(seen, torch.arange(1, rows + 1, device=mask.device))

        ids = nn.functional.pad(input_ids.flatten(), (0, 1), value=self.pad_id)[places]
        if self.config.model_type in _ROBERTA_FAMILY:
            padded = self.model.embeddings.create_position_ids_from_input_ids(
                input_ids, self.pad_id
            )
            positions = nn.functional.pad(padded.flatten(), (0, 1))[places]
        else:
            positions = places % length
        hidden = self.model.embeddings(
            input_ids=ids[None], position_ids=positions[None], token_type_ids=ids.new_zeros(1, 1)
        )[0]
        hidden = run_layers(self.model.encoder.layer, hidden, offsets, length, self.backend)

        unpacked = hidden.new_zeros(batch * length + 1, self.hidden_size)
        return unpacked.index_copy_(0, places, hidden)[:-1].view(batch, length, -1)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the configuration and the tokenizer. The weights belong to `state_dict`."""
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def extra_repr(self) -> str:
        return f"{self.name!r}, packed={self.packed}, backend={self.backend!r}"


def _packed_rows(count: Tensor, capacity: int | None) -> int:
    """How many rows to compute for `count` real tokens. Too few would drop tokens silently."""
    if capacity is None:
        return max(int(count), 1)
    if not count.is_cpu:
        torch._assert_async(count <= capacity, "capacity is below the count of real tokens")
    elif count > capacity:
        raise InputError(f"capacity is {capacity}, and the batch has {int(count)} real tokens")
    return max(capacity, 1)


def _load(name: str, pretrained: bool) -> tuple[Any, Any, Any]:
    """Returns the configuration, the tokenizer and the encoder, in fp32."""
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": not pretrained}
    missing: list[str] = []
    try:
        with _quiet_transformers():
            config = transformers.AutoConfig.from_pretrained(name, **options)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
            if pretrained:
                model, report = transformers.AutoModel.from_pretrained(
                    name,
                    dtype=torch.float32,
                    use_kernels=False,
                    output_loading_info=True,
                    **options,
                )
                missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
            else:
                model = transformers.AutoModel.from_config(
                    config, dtype=torch.float32, trust_remote_code=False
                )
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load the text encoder {name!r}; give a name on the Hugging Face Hub, such as "
            f"google-bert/bert-base-uncased, or a folder that holds a model: {cause}"
        ) from error
    if missing:
        raise InputError(
            f"the text encoder {name!r} lacks {len(missing)} of its weights, such as {missing[0]}"
        )
    # Parameters that get no gradient would stop DistributedDataParallel.
    if config.is_encoder_decoder:
        model = model.get_encoder()
    elif "add_pooling_layer" in inspect.signature(type(model).__init__).parameters:
        model.pooler = None
    return config, tokenizer, model


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides the table of pretraining heads that an encoder is expected to leave unused."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
