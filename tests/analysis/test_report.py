import base64
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from fastmsa.cli import main
from fastmsa.data import Dataset
from fastmsa.errors import InputError
from fastmsa.training.run import train
from tests.training.helpers import TINY, dataset, read_rows, save_encoder, splits

pytest.importorskip("captum")

from fastmsa.analysis import figures
from fastmsa.analysis.findings import examine
from fastmsa.analysis.report import report

MARKUP = '</td><script>alert("很好")</script> & $x$'
QUICK = TINY | {"progress": False}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    content = splits()
    content["test"]["texts"][0] = content["test"]["ids"][0] = MARKUP
    content["test"]["vision"][2] = []
    Dataset.from_arrays(**content).save(root / "data")
    encoder = save_encoder(root / "encoder")
    for model in ("amte", "htrn"):
        train(model, root / "data", root / model, text_encoder=encoder, **QUICK)
    return root


@pytest.fixture(scope="module")
def findings(runs):
    return {model: examine(runs / model) for model in ("amte", "htrn")}


@pytest.mark.parametrize(
    ("model", "own"), [("amte", {"Exchanged tokens"}), ("htrn", {"Alignment attention", "Gates"})]
)
def test_the_page_stands_alone_and_text_stays_text(runs, model, own):
    assert main(["report", str(runs / model)]) == 0
    page = Page(runs / model / "report.html")
    common = {"Training curves", "Predicted against true", "ROC and precision-recall"}
    drawn = {name for name in page.images if not name.startswith("Integrated gradients")}
    assert drawn == common | {"Representations"} | own
    assert "Integrated gradients: Most positive" in page.images
    for source in page.images.values():
        assert base64.b64decode(source.removeprefix("data:image/png;base64,")).startswith(
            b"\x89PNG"
        )
    assert not page.tags & {"script", "link", "a"}
    assert page.texts.count(MARKUP) == 2  # the id and the text, among the worst clips


@pytest.mark.parametrize("model", ["amte", "htrn"])
def test_figures_show_the_runs_own_predictions(runs, findings, model):
    rows = read_rows(runs / model / "predictions.csv")
    pairs = np.array([[row["label"], row["prediction"]] for row in rows], float)
    scatter = figures.predicted_against_true(findings[model]).axes[0].collections[0]
    np.testing.assert_allclose(scatter.get_offsets(), pairs, atol=1e-5)
    assert findings[model].worst(1)[0] == np.abs(pairs[:, 0] - pairs[:, 1]).argmax()
    positive, negative = pairs[pairs[:, 0] > 0, 1], pairs[pairs[:, 0] < 0, 1]
    area = (positive[:, None] > negative).mean()
    assert f"{area:.3f}" in figures.roc_and_precision_recall(findings[model]).axes[0].get_title()


def test_integrated_gradients_add_up_over_the_real_frames(findings):
    subject = findings["htrn"]
    for row in (1, 2):
        attribution = subject.attribute(row)
        assert len(attribution.frames["audio"]) == len(subject.clips.audio[row])
        assert len(attribution.frames["vision"]) == len(subject.clips.vision[row])
        assert attribution.tokens["text"] == ["[CLS]", *subject.clips.texts[row].split(), "[SEP]"]
        assert abs(attribution.score - attribution.baseline) > 1e-3
        assert attribution.unexplained == pytest.approx(0, abs=1e-4)


def test_exchanges_are_drawn_for_amte_alone(findings):
    shares = figures.exchanged_tokens(findings["amte"], row=0).axes[0].images[0].get_array()
    assert shares.sum(axis=1).tolist() == [2, 2, 2]  # ceil(0.2 * (7 - 1)) of 8 tokens
    assert not shares[:, 0].any()
    with pytest.raises(InputError, match="exchanged"):
        figures.exchanged_tokens(findings["htrn"])


def test_costs_match_a_count_by_hand(findings):
    subject = findings["htrn"]
    weights = subject.predictor.model.parameters()
    assert sum(subject.parameter_counts().values()) == sum(one.numel() for one in weights)
    tokenized = subject.predictor.model.encoder.tokenize(subject.clips.texts, 128)
    tokens = np.array([len(ids) for ids in tokenized])
    # Two layers of width 16: six square matrices, and attention's two products.
    expected = 2 * 2 * (6 * 16 * 16 * tokens + 2 * 16 * tokens**2)
    assert subject.flops()["text encoder"] == pytest.approx(expected.mean())


def test_a_joint_run_with_no_raw_text_and_an_unscored_test_split(tmp_path):
    dataset(raw_text=False).save(tmp_path / "first")
    second = splits(raw_text=False, vision=None, reach=1)
    second["valid"]["labels"] = np.full(7, 0.5)
    Dataset.from_arrays(**second).save(tmp_path / "second")
    data = [tmp_path / "first", tmp_path / "second"]
    train("amte", data, tmp_path / "run", score_test=False, **QUICK)
    texts = Page(report(tmp_path / "run")).texts
    assert {"first: valid split, 7 clips", "second: valid split, 7 clips"} <= set(texts)
    assert "Not drawn: the curves need both positive and negative clips." in texts


def test_missing_or_changed_data_and_unfinished_runs_are_named(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    dataset(raw_text=False).save(data)
    train("htrn", data, run, **QUICK)
    with pytest.raises(InputError, match=r"holds no run; name one run, such as .*run"):
        report(tmp_path)
    shutil.move(data, tmp_path / "moved")
    with pytest.raises(InputError, match="no longer at"):
        report(run)
    assert examine(run, tmp_path / "moved", split="train").scores.shape == (21,)
    dataset(22, raw_text=False).save(data)
    with pytest.raises(InputError, match="has changed since training"):
        report(run)
    (run / "metrics.json").unlink()
    with pytest.raises(InputError, match="has not finished"):
        report(run)
