import copy

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fastmsa.errors import InputError
from fastmsa.models.text_encoder import TextEncoder
from fastmsa.training.captured import CapturedStep

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 20,
    "initializer_range": 0.3,
}
PACKED = ["bert", "roberta", "xlm-roberta", "camembert"]
PADDED = ["distilbert", "albert"]

masks = st.integers(1, 9).flatmap(
    lambda length: st.lists(
        st.lists(st.booleans(), min_size=length, max_size=length), min_size=1, max_size=4
    )
)


def write_model(folder, family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=PACKED + PADDED)
def pair(request, tmp_path_factory):
    """Our encoder and Hugging Face's own, loaded separately from one folder."""
    folder = write_model(tmp_path_factory.mktemp("model"), request.param)
    ours = TextEncoder(folder).double()
    assert ours.packed == (request.param in PACKED)
    return ours, transformers.AutoModel.from_pretrained(folder).double()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return TextEncoder(write_model(tmp_path_factory.mktemp("bert"), "bert"))


@pytest.fixture(scope="module")
def real():
    return TextEncoder(SMALL_BERT)


def gradients(model, output):
    model.zero_grad()
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    (output * weights).sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@given(mask=masks, spare=st.none() | st.integers(0, 5))
def test_outputs_and_gradients_equal_the_padded_model(pair, mask, spare):
    ours, theirs = pair
    mask = torch.tensor(mask)
    ids = torch.randint(3, 40, mask.shape, generator=torch.Generator().manual_seed(0))
    ids = ids.where(mask, ours.pad_id)
    capacity = None if spare is None else int(mask.sum()) + spare

    output = ours(ids, mask.long(), capacity=capacity)
    expected = theirs(ids, attention_mask=mask.long()).last_hidden_state * mask[..., None]

    torch.testing.assert_close(output, expected)
    expected_gradients = gradients(theirs, expected)
    for name, gradient in gradients(ours.model, output).items():
        assert gradient is not None, f"{name} is unused"
        torch.testing.assert_close(gradient, expected_gradients[name], msg=name)


def test_a_real_encoder_equals_its_padded_self(real):
    batch = real.tokenizer(["a fine film", "", "dull, and far too long"], padding=True)
    ids, mask = torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"])
    expected = real.model(ids, attention_mask=mask).last_hidden_state * mask[..., None]
    torch.testing.assert_close(real(ids, mask), expected, atol=1e-4, rtol=1e-4)


def test_only_real_tokens_are_computed(bert):
    mask = torch.arange(12) < torch.tensor([[3], [0], [5]])
    shapes = []
    dense = bert.model.encoder.layer[0].intermediate.dense
    with dense.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        bert(torch.full((3, 12), 5), mask)
        bert(torch.full((3, 12), 5), mask, capacity=16)
    assert shapes == [(8, 16), (16, 16)]


def test_ids_under_the_mask_are_never_looked_up(pair):
    ours, _ = pair
    mask = torch.tensor([[1, 1, 0, 0]])
    expected = ours(torch.tensor([[5, 6, 7, 8]]), mask)
    assert torch.equal(ours(torch.tensor([[5, 6, -100, 10**6]]), mask), expected)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_an_empty_batch_gives_an_empty_result(bert, shape):
    empty = torch.zeros(shape, dtype=torch.long)
    assert bert(empty, empty).shape == (*shape, 16)


def test_attention_dropout_has_the_padded_models_distribution(tmp_path):
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.4}
    encoder = TextEncoder(write_model(tmp_path, "bert", **settings)).train()
    ids = torch.tensor([[5, 9, 7, 11, 0]]).expand(4000, -1)
    with torch.no_grad():
        ours = encoder(ids, ids > 0)[:, :4]
        theirs = encoder.model(ids, attention_mask=ids > 0).last_hidden_state[:, :4]
        assert encoder.eval()(ids[:8], ids[:8] > 0).std(0).max() < 1e-5
    standard_error = theirs.std(0) * (2 / 4000) ** 0.5
    assert ((ours.mean(0) - theirs.mean(0)).abs() < 5 * standard_error).all()
    assert abs(ours.std(0).mean() / theirs.std(0).mean() - 1) < 0.03


def test_autocast_is_as_accurate_as_the_padded_model(bert):
    ids = torch.randint(3, 40, (16, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    exact = copy.deepcopy(bert).double()(ids, mask)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = bert(ids, mask), bert.model(ids).last_hidden_state
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_replayed_graph_follows_new_masks_and_redraws_attention_dropout(tmp_path):
    folder = write_model(tmp_path, "roberta", hidden_dropout_prob=0.0, pad_token_id=0)
    encoder = TextEncoder(folder, backend="triton").cuda()
    step = CapturedStep(lambda ids: encoder(ids, ids > 0, capacity=32))
    for seed in range(4):
        torch.manual_seed(seed)
        ids = (torch.randint(3, 40, (3, 9)) * (torch.rand(3, 9) < 0.7)).cuda()
        expected = encoder.model(ids, attention_mask=ids > 0).last_hidden_state
        torch.testing.assert_close(step(ids=ids)[ids > 0], expected[ids > 0], atol=1e-4, rtol=1e-4)
    encoder.train()
    step.reset()
    *_, third, fourth = (step(ids=ids) for _ in range(4))
    assert step.graphs == 1 and not torch.equal(third, fourth)


def test_tokenize_lowers_capitals_only_and_truncates(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "Good", "GOOD"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(tmp_path)
    encoder = TextEncoder(write_model(tmp_path, "bert"))
    assert encoder.tokenize(["GOOD", "Good GOOD", "", "good " * 9], 5) == [
        [2, 5, 3],
        [2, 6, 7, 3],
        [2, 3],
        [2, 5, 5, 5, 3],
    ]
    assert len(encoder.tokenize(["good " * 99], 1000)[0]) == SIZES["max_position_embeddings"]
    assert encoder.tokenize([], 5) == []
    with pytest.raises(InputError, match="special tokens"):
        encoder.tokenize(["good"], 1)
    with pytest.raises(InputError, match="not one string"):
        encoder.tokenize("good", 5)


def test_save_and_state_dict_restore_the_encoder(real, tmp_path):
    real.save(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    restored = TextEncoder(tmp_path, pretrained=False)
    restored.load_state_dict(real.state_dict())
    tokens = restored.tokenize(["A fine film"], 10)
    assert tokens == real.tokenize(["A fine film"], 10)
    ids = torch.tensor(tokens)
    assert torch.equal(restored(ids, ids > 0), real(ids, ids > 0))


def test_an_encoder_decoder_model_gives_its_encoder(tmp_path):
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=8, num_layers=1)
    model = transformers.T5Model(config).eval()
    model.save_pretrained(tmp_path)
    ids = torch.tensor([[5, 6, 7]])
    expected = model.encoder(ids).last_hidden_state
    torch.testing.assert_close(TextEncoder(tmp_path)(ids, ids > 0), expected)


def test_wrong_inputs_are_named(bert):
    ids = torch.full((2, 4), 5)
    with pytest.raises(InputError, match="capacity is 7, and the batch has 8"):
        bert(ids, ids > 0, capacity=7)
    with pytest.raises(InputError, match=r"\(2, 4\) and \(2, 3\)"):
        bert(ids, ids[:, :3])
    with pytest.raises(InputError, match="at most 20"):
        bert(ids.repeat(1, 6), ids.repeat(1, 6))
    with pytest.raises(InputError, match="no tokenizer files"):
        bert.tokenize(["good"], 5)


def test_what_cannot_be_loaded_is_named_in_one_line(tmp_path):
    def refused(name, cause="cannot load", **options):
        with pytest.raises(InputError, match=cause) as error:
            TextEncoder(name, **options)
        assert str(name) in str(error.value) and "\n" not in str(error.value)

    refused("no-such-encoder", pretrained=False)
    refused(tmp_path / "absent")
    refused(tmp_path)
    weights = write_model(tmp_path, "bert") / "model.safetensors"
    safetensors.torch.save_file({"other": torch.zeros(1)}, weights)
    refused(tmp_path, "lacks .* of its weights")
    weights.write_bytes(weights.read_bytes()[:20])
    refused(tmp_path)
