import numpy as np
from PIL import Image

from qcompiler.data import InputSpec, Preprocess, open_data


def test_a_folder_of_images_is_known_by_every_picture_and_its_class(tmp_path):
    def identity():
        spec = InputSpec("x", np.dtype(np.float32), ("N", 3, 4, 4))
        return open_data(tmp_path, Preprocess(preset="unit")).bind([spec]).origin.identity()

    for number in range(4):
        (tmp_path / str(number // 2)).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), number).save(tmp_path / str(number // 2) / f"{number}.png")
    seen = [identity(), identity()]
    (tmp_path / "0/1.png").rename(tmp_path / "1/1.png")
    seen.append(identity())
    Image.new("RGB", (4, 4), 9).save(tmp_path / "1/3.png")
    assert len({*seen, identity()}) == 3
