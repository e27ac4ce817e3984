import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastmsa
from fastmsa.errors import InputError
from tests.nn.modules import build, inputs, result_and_gradients

both_models = pytest.mark.parametrize("name", ["AMTE", "HTRN"])
VARIANTS = [
    *[("AMTE", {"fusion": kind}) for kind in ("add", "concat", "cross_attention", "low_rank")],
    *[("AMTE", {"dominant": lead}) for lead in ("audio", "vision", "hyper")],
    *[("AMTE", {part: False}) for part in ("context", "hyper_modal", "cross_modal", "residual")],
    *[("HTRN", {"guide": lead}) for lead in ("audio", "vision")],
    *[("HTRN", {"scales": scales}) for scales in ((0,), (1,), (0, 2))],
    *[("HTRN", {"insertion": place}) for place in ("front", "end", "none")],
    *[
        (name, dict.fromkeys(dims))
        for name in ("AMTE", "HTRN")
        for dims in (["audio_dim"], ["vision_dim"], ["audio_dim", "vision_dim"])
    ],
]


def test_htrn_has_its_papers_size():
    assert sum(p.numel() for p in fastmsa.HTRN(768, 5, 20).parameters()) == 2_471_687


@both_models
@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=6), seed=st.integers(0, 99))
def test_a_score_depends_on_the_clips_real_frames_alone(name, lengths, seed):
    network = build(name, dtype=torch.float64)
    torch.manual_seed(seed)
    batch = {}
    for key in ("text", "audio", "vision", "context")[: 3 + network.uses_context]:
        mask = (
            torch.rand(len(lengths), 70).argsort(1) < torch.tensor(lengths).roll(len(key))[:, None]
        )
        frames = torch.randn(len(lengths), 70, 12, dtype=torch.float64)
        batch |= {key: frames.masked_fill(~mask[..., None], torch.nan), f"{key}_mask": mask}
    scores, grads = result_and_gradients(network, network, batch)
    alone = {key: x[:1, batch[f"{key}_mask"][0]] for key, x in batch.items() if x.ndim == 3}
    torch.testing.assert_close(network(**alone), scores[:1])
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_a_variant_differs_and_uses_every_parameter(name, settings):
    network, batch = build(name, **settings), inputs(name)
    scores, _ = result_and_gradients(network, network, batch)
    assert not torch.allclose(scores, build(name)(**batch))
    torch.testing.assert_close(network.explain(**batch)["score"], scores)


@both_models
def test_data_sets_have_their_own_projections(name):
    network, batch = build(name, audio_dim=[12, None, 3]), inputs(name)
    network(**batch | {"audio": batch["audio"][..., :3]}, source=2).sum().backward()
    projections = network.embedding.projections
    assert projections["audio_0"].weight.grad is None
    assert projections["audio_2"].weight.grad.any()
    silent = batch | {"audio_mask": torch.zeros_like(batch["audio_mask"])}
    torch.testing.assert_close(network(**batch | {"audio": None}, source=1), network(**silent))


def test_no_context_is_an_empty_context():
    network, batch = build("AMTE"), inputs("AMTE")
    empty = batch | {"context_mask": torch.zeros_like(batch["context_mask"])}
    torch.testing.assert_close(network(**batch | {"context": None}), network(**empty))


@both_models
def test_a_forgotten_or_misshapen_modality_is_an_error(name):
    network, batch = build(name), inputs(name)
    with pytest.raises(InputError, match="audio is missing"):
        network(**batch | {"audio": None})
    with pytest.raises(InputError, match=r"vision_dim=12\), got \(2, 5, 7\)"):
        network(**batch | {"vision": batch["vision"][..., :7]})
