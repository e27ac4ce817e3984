import json

import numpy as np
import pytest

from fastmsa.data import extract_clip, load, media, prepare
from fastmsa.errors import InputError
from tests.data.files import assert_frames, sequences, write_tone

CLEAN = """video_id,clip_id,text,label,mode
-v,0002,"well, ""good""\",1.5,train
-v,0001,NA,-0.25,train
007,0001,还行,0,test
"""
OPENFACE = """frame, face_id, timestamp, confidence, success, AU01_r, AU02_r
1, 0, 0.0, 0.00, 0, 9.0, 9.0
2, 0, 0.1, 0.98, 1, 0.5, 1.0
3, 0, 0.2, 0.00, 0, 9.0, 9.0
4, 0, 0.3, 0.98, 1, 1.5, 2.0
"""
STEMS = ["Raw/-v/0002", "Raw/-v/0001", "Raw/007/0001"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write(tmp_path / "label.csv", CLEAN)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def test_text_alone(table, caplog):
    splits = load(table).splits
    assert splits["train"].ids == ["-v$_$0002", "-v$_$0001"]
    assert splits["train"].texts == ['well, "good"', "NA"]
    assert splits["train"].labels.tolist() == [1.5, -0.25]
    assert splits["test"].ids == ["007$_$0001"]
    assert "text alone" in caplog.text


def test_a_spreadsheets_file_reads_the_same(table):
    expected = load(table).fingerprint
    saved = (
        "\ufeffMy clips, 2nd try;;;;\r\n;;;;\r\nMode;Video ID;Clip ID; Text ;LABEL;\r\n"
        'Train;-v;0002.0;"well, ""good""";1,5;\r\n;;;;\r\n'
        "train;-v;0001;NA;−0,25\r\nTEST;007;0001;还行;0"
    )
    assert load(write(table, saved)).fingerprint == expected


def test_unsplit_and_unlabelled(table):
    clips = load(write(table, "text\nfine\n")).splits["all"]
    assert (clips.texts, clips.labels) == (["fine"], None)
    assert load(write(table, CLEAN.replace(",0,test", ",,test"))).splits["test"].labels is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.25", "", "line 3: the label is empty"),
        (",0,test", ",nan,test", "line 4: the label is empty, NaN"),
        ("-0.25", '"1,234"', "line 3: label '1,234' is not a number"),
        (",NA,", ",yes, no,", "line 3 has 6 cells"),
        (",NA,", ',"NA,', "line 3 has an unmatched quote"),
        ("0,test", "0,tset", "line 4: mode is 'tset'"),
        ("0002", "0001", "lines 2 and 3 are both clip"),
        ("007", "", "line 4 has no video_id"),
        ("text", "words", "no header line with a column named 'text'"),
        ("mode", "label", "'label' occurs twice"),
    ],
)
def test_faults_name_their_line(table, old, new, message):
    with pytest.raises(InputError, match=message):
        load(write(table, CLEAN.replace(old, new)))


def test_failed_rows_stop_the_run_and_the_rest_is_not_redone(table, tmp_path, monkeypatch, caplog):
    pytest.importorskip("joblib")
    paths = [tmp_path / f"{stem}.csv" for stem in STEMS]
    write(paths[0], OPENFACE[:-6])
    write(paths[2], OPENFACE)
    with pytest.raises(InputError, match="2 of 3 rows failed"):
        prepare(table, tmp_path / "out")
    assert "line 5 has no value for au02_r" in caplog.text
    assert "-v$_$0001 failed: no vision file" in caplog.text
    assert not (tmp_path / "out").exists()

    write(paths[0], OPENFACE)
    write(paths[1], OPENFACE)
    calls, extract = [], media.extract
    monkeypatch.setattr(media, "extract", lambda *given: calls.append(given[0]) or extract(*given))
    dataset = prepare(table, tmp_path / "out")
    assert calls == paths[:2]
    assert dataset.splits["test"].vision[0].tolist() == [[0.5, 1], [1.5, 2]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Raw", "label.csv", "out"]


def test_workers_keep_order_and_skipped_rows_are_recorded(table, tmp_path):
    pytest.importorskip("joblib")
    write(table, "video_id,clip_id,text\n" + "".join(f"v,{row},a\n" for row in range(1, 41)))
    clips = sequences(range(1, 39), 3)
    for row, clip in enumerate([*clips, np.ones((2, 4)), np.array([print])], 1):
        np.save(tmp_path / f"v_{row}.npy", clip)
    dataset = prepare(table, tmp_path / "out", workers=2, skip_failed=True)
    assert_frames(dataset.splits["all"].vision, clips)
    failed = json.loads((tmp_path / "out/failed.json").read_text())
    assert "4 wide, and most clips are 3 wide" in failed["v$_$39"]
    assert "not a complete .npy file of numbers" in failed["v$_$40"]


def test_media_that_match_no_row_are_not_ignored(table, tmp_path):
    write_tone(tmp_path / "Raw/other/1.wav")
    with pytest.raises(InputError, match="no file in Raw/ belongs to a row"):
        load(table)
    assert load(table, features={}).splits["train"].audio is None


@pytest.mark.parametrize(("tool", "width"), [("librosa", 33), ("opensmile", 25)])
def test_a_new_clip_gets_the_features_of_the_prepared_ones(table, tmp_path, tool, width):
    pytest.importorskip(tool)
    for row, stem in enumerate(STEMS):
        sound = write_tone(tmp_path / f"{stem}.wav", 220 * (row + 1))
        write(sound.with_suffix(".csv"), OPENFACE)
    dataset = prepare(table, tmp_path / "out", audio=tool)
    clips, clip = dataset.splits["test"], extract_clip(dataset.features, sound)
    assert clips.audio.width == width
    assert_frames(clips.audio, [clip["audio"]])
    assert_frames(clips.vision, [clip["vision"]])
    assert load(table, features=dataset.features).fingerprint == dataset.fingerprint


def test_a_tone_has_its_pitch_in_wav_and_mp4(tmp_path):
    av = pytest.importorskip("av")
    wav = write_tone(tmp_path / "a.wav", 440, seconds=1)
    with av.open(wav) as source, av.open(tmp_path / "a.mp4", "w") as target:
        stream = target.add_stream("aac", rate=44100)
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    for path in (wav, tmp_path / "a.mp4"):
        audio = extract_clip({"audio": media.AUDIO_RECIPES["librosa"]}, path)["audio"]
        assert len(audio) == pytest.approx(22050 / 512, abs=2)
        assert audio[20, 0] == pytest.approx(2 * 440 / 22050, rel=0.02)
        assert audio[20, 21:].argmax() == 9  # the note A


def test_a_playlist_in_disguise_opens_no_other_file(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    write_tone(tmp_path / "other.wav")
    playlist = write(tmp_path / "a.mp4", "ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(InputError, match="cannot be decoded"):
        extract_clip({"audio": media.AUDIO_RECIPES["librosa"]}, playlist)


def test_openface_columns_are_taken_by_name(tmp_path):
    features = {"vision": {"tool": "openface", "columns": ["au02_r", "au01_r"]}}
    path = write(tmp_path / "a.csv", OPENFACE)
    assert extract_clip(features, vision=path)["vision"].tolist() == [[1, 0.5], [2, 1.5]]
    with pytest.raises(InputError, match="cannot be made from this file"):
        extract_clip({}, vision=path)
    with pytest.raises(InputError, match="several faces"):
        extract_clip(features, vision=write(path, OPENFACE.replace("4, 0", "4, 1")))


def test_openface_landmarks_differ_by_case_and_remarks_are_no_feature(tmp_path):
    path = write(tmp_path / "a.csv", "frame, success, x_0, X_0, pose_Tx, notes\n1, 1, 2, 3, 4, ok")
    features = {"vision": media.vision_recipe(path)}
    assert extract_clip(features, vision=path)["vision"].tolist() == [[2, 3, 4]]
