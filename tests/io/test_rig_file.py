import chex
import numpy as np
import pytest

import mptjax as mpt

FULL = """format = 1
length_unit = "mm"
field_unit = "uT"
background = "constant"
[volume]
cylinder = { base = [0, 0, 0], axis = [0, 0, 2], radius = 50, height = 200 }
[noise]
absolute = 0.2
relative = 0.01
[magnet]
moment = 0.05
[mount]
plane = { centre = [0, 0, -10], normal = [0, 0, 1], size = [100, 80] }
spacing = 10
fixed = ["a"]
keep_out = [{ box = { min = [0, 0, -20], max = [5, 5, 0] } }]
[recording]
count = 0.15
time_column = "tick"
time_unit = "ms"
[[sensor]]
name = "a"
position = [0.5, 1, -10]
offset = [1, 2, 3]
noise = [0.1, 0.2, 0.3]
range = 4900
[[sensor]]
name = "<b>"
position = [60, 0, -10]
axes = [[0, 0, -1.02]]
columns = ["ch 7"]
"""


def load(tmp_path, text):
    (tmp_path / "rig.toml").write_bytes(text.encode())
    return mpt.load_rig(tmp_path / "rig.toml")


def test_every_key_is_read_in_si_and_survives_saving(tmp_path):
    rig = load(tmp_path, FULL)
    np.testing.assert_allclose(rig.positions, [[5e-4, 1e-3, -0.01], [0.06, 0, -0.01]])
    np.testing.assert_allclose(rig.noise.absolute, [1e-7, 2e-7, 3e-7, 2e-7])
    np.testing.assert_allclose([*rig.range, *rig.offset], [4.9e-3] * 3 + [np.inf, 1e-6, 2e-6, 3e-6, 0])
    np.testing.assert_allclose(
        [rig.volume.radius, *rig.mount.surface.size, rig.mount.spacing, rig.moment], [0.05, 0.1, 0.08, 0.01, 0.05]
    )
    mpt.save_rig(rig, tmp_path / "again.toml")
    chex.assert_trees_all_close(mpt.load_rig(tmp_path / "again.toml"), rig, rtol=1e-14)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy rig, bed A\n\n" + FULL.replace("\n", "  # note\r\n"),
        FULL.replace('"uT"', '"µT"')
        .replace('"mm"', '"Millimetres"')
        .replace("[volume]", "[Volume]")
        .replace("position", "Position"),
        FULL.replace("[0.5, 1, -10]", "[0,5; 1; -10]").replace("absolute = 0.2", "absolute = 0,2"),
        FULL.replace(" = ", " =\xa0", 4).replace("4900", '"4900"').replace("\xa01", ' "1"'),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    chex.assert_trees_all_equal(load(tmp_path, text), load(tmp_path, FULL))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("offset =", "ofset =", "sensor 1: unknown key `ofset`"),
        ('"uT"', '"furlong"', "field_unit: unknown unit 'furlong'"),
        ('length_unit = "mm"', "", "missing key `length_unit`"),
        ("[60, 0, -10]", "[60, 0]", "sensor 2, position"),
        ("[1, 2, 3]", "[1, 2]", "sensor a: offset has 2 values"),
        ("range = 4900", "range = 4,900", "line 26"),
        ("format = 1", "format = 2", "reads format 1"),
        ("radius = 50", "radius = -50", "volume: cylinder radius must be positive"),
        ("format = 1", "#" * 5_000_000, "4 MB at most"),
    ],
    ids=range(9),
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(mpt.InputError, match=rf"rig\.toml: .*{message}"):
        load(tmp_path, FULL.replace(old, new))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 4_000_001, "4 MB at most"),
        ("[[sensor]]\nposition = [0, 0, 0]\n" * 4097, "4,097 sensors; the limit is 4,096"),
    ],
    ids=["size", "sensors"],
)
def test_a_file_past_a_limit_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "big.toml").write_text('length_unit = "m"\nfield_unit = "T"\n' + text)
    with pytest.raises(mpt.InputError, match=rf"big\.toml: .*{message}"):
        mpt.load_rig(tmp_path / "big.toml")


@pytest.mark.parametrize("line", ['background: "none"', "Background none", "backgroud: none", "volume]"])
def test_a_mistyped_first_line_is_no_title(tmp_path, line):
    rest = FULL.replace('background = "constant"\n', "")
    with pytest.raises(mpt.InputError, match=r"rig\.toml: line 2: expected"):
        load(tmp_path, f"Rig: bed A\n{line}\n{rest}")
    assert load(tmp_path, f"Rig: bed A\nDate: 2024-03-01\nSensor array 2\n# {line}\n{rest}").background == "auto"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_from_windows(tmp_path, encoding):
    (tmp_path / "saved.toml").write_text(FULL.replace('"uT"', '"µT"'), encoding, newline="\r\n")
    chex.assert_trees_all_equal(mpt.load_rig(tmp_path / "saved.toml"), load(tmp_path, FULL))
