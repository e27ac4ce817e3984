import pytest

from fastmsa.data import Dataset
from fastmsa.errors import InputError
from fastmsa.training.defaults import PRESETS
from fastmsa.training.settings import resolve_settings
from fastmsa.training.sources import choose_encoder, choose_scale
from tests.training.helpers import splits


def test_options_win_over_the_file_and_the_file_over_the_preset(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('preset = "sims"\nepochs = 7\nencoder_lr = 1.0\n[network]\ntokens = 6\n')
    settings = resolve_settings("htrn", file, lr=0.5, network={"interval": 2})
    assert (settings.epochs, settings.batch_size) == (7, 64)
    assert (settings.encoder_lr, settings.fusion_lr) == (0.5, 0.5)
    assert settings.network.items() >= {"cross_depth": 4, "tokens": 6, "interval": 2}.items()
    assert resolve_settings("htrn", lr=0.5, encoder_lr=0.1).encoder_lr == 0.1


def test_every_preset_resolves_and_htrn_follows_its_paper():
    rows = {
        (model, name): resolve_settings(model, preset=name)
        for model in PRESETS
        for name in PRESETS[model]
    }
    assert {
        name: (row.network["cross_depth"], row.batch_size, row.fusion_lr, row.epochs)
        for (model, name), row in rows.items()
        if model == "htrn"
    } == {
        "mosi": (2, 64, 6e-5, 50),
        "mosei": (3, 128, 6e-5, 100),
        "sims": (4, 64, 2e-5, 100),
        "mosi+mosei": (2, 128, 2e-5, 50),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"epochs": 0}, "at least 1"),
        ({"epochs": True}, "of type int"),
        ({"lr": float("nan")}, "lr must be finite"),
        ({"ema_decay": 1}, "below 1"),
        ({"freeze_encoder": "no"}, "of type bool"),
        ({"preset": "iemocap"}, "one of mosi"),
        ({"without": ["text"]}, "one of audio, vision"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        resolve_settings("amte", **options)


def written_in(text, reach):
    content = splits(reach=reach)
    content["train"]["texts"] = [text] * 21
    return {"data": Dataset.from_arrays(**content)}


@pytest.mark.parametrize(
    ("text", "reach", "encoder", "scale"),
    [
        ("A VERY GOOD FILM", 3, "FacebookAI/roberta-base", "mosi"),
        ("这部电影真的OK", 1, "google-bert/bert-base-chinese", "sims"),
    ],
)
def test_the_data_decide_encoder_and_scale(text, reach, encoder, scale):
    data, settings = written_in(text, reach), resolve_settings("amte")
    assert choose_encoder("amte", data, settings).text_encoder == encoder
    assert choose_scale("data", data["data"], settings) == scale


@pytest.mark.parametrize(
    ("text", "preset"), [("хороший фильм", None), ("良い映画でした", None), ("好电影", "mosi")]
)
def test_no_encoder_of_another_language_is_chosen(text, preset):
    with pytest.raises(InputError, match="--text-encoder"):
        choose_encoder("htrn", written_in(text, 3), resolve_settings("htrn", preset=preset))


def test_a_scale_that_would_clip_the_labels_is_refused():
    with pytest.raises(InputError, match="clips to ±1"):
        choose_scale("data", written_in("a", 3)["data"], resolve_settings("htrn", preset="sims"))
