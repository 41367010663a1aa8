"""The facts about the built-in data sets."""

from typing import Any, NamedTuple

from sr_jax.data.types import DataInfo

_DIGITS = tuple(str(digit) for digit in range(10))

KNOWN = {
    "digits": DataInfo((8, 8, 1), _DIGITS, examples={"train": 1_437, "test": 360}),
    "cifar10": DataInfo(
        (32, 32, 3),
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2023, 0.1994, 0.2010),
        examples={"train": 50_000, "test": 10_000},
    ),
    "svhn": DataInfo(
        (32, 32, 3),
        _DIGITS,
        mean=(109.9 / 255, 109.7 / 255, 113.8 / 255),
        std=(50.1 / 255, 50.6 / 255, 50.8 / 255),
        examples={"train": 73_257, "test": 26_032},
    ),
    "smallnorb": DataInfo(
        (32, 32, 1),
        ("animal", "human", "airplane", "truck", "car"),
        mean=(0.0,),
        std=(1.0,),
        stored_size=(48, 48),
        examples={"train": 48_600, "test": 48_600},
    ),
}

_AUGMENTATION: dict[str, dict[str, Any]] = {
    "cifar10": {"pad": 4, "flip": True},
    "svhn": {"pad": 4},
    "smallnorb": {"brightness": 32 / 255, "contrast": 0.3},
}


def augmentation(name: str) -> dict[str, Any]:
    """The default `data.pad`, `flip`, `brightness` and `contrast` of a data set."""
    return {"pad": 0, "flip": False, "brightness": 0.0, "contrast": 0.0, **_AUGMENTATION.get(name, {})}


class Download(NamedTuple):
    """A published file."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        """Its file name."""
        return self.url.rpartition("/")[2]


NORB_TRAIN, NORB_TEST = "smallnorb-5x46789x9x18x6x2x96x96-training", "smallnorb-5x01235x9x18x6x2x96x96-testing"
_NORB = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
_SVHN = "http://ufldl.stanford.edu/housenumbers/"

# The addresses and checksums are those that TensorFlow Datasets ships; a test holds them to that.
DOWNLOADS = {
    "cifar10": (
        Download(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            170_052_171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ),
    "svhn": (
        Download(
            f"{_SVHN}train_32x32.mat", 182_040_794, "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8"
        ),
        Download(
            f"{_SVHN}test_32x32.mat", 64_275_384, "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b"
        ),
    ),
    "smallnorb": (
        Download(
            f"{_NORB}{NORB_TRAIN}-dat.mat.gz",
            131_896_188,
            "5ffd6272a07d32695ee1082a26a41a93a37aab8c28da047f8c34ed348d214873",
        ),
        Download(
            f"{_NORB}{NORB_TRAIN}-cat.mat.gz", 348, "2784e542c1922060691090952b6cd6278879a216c90f81476f0f00256d42cdaa"
        ),
        Download(
            f"{_NORB}{NORB_TRAIN}-info.mat.gz",
            71_052,
            "de7eb932ebe7a4ee16217fead60660d0eb3d23632c2f4d1c51f88c501c17bf32",
        ),
        Download(
            f"{_NORB}{NORB_TEST}-dat.mat.gz",
            130_799_817,
            "cf7104eed3e51174d2f65b66d1e5878b9da233b886f161b0d88f4510ba2c7474",
        ),
        Download(
            f"{_NORB}{NORB_TEST}-cat.mat.gz", 347, "ecaf6d5bb8c3bc5eab9cf0258f6d2198dd474e016e374836fc097f2e5ff509ff"
        ),
        Download(
            f"{_NORB}{NORB_TEST}-info.mat.gz",
            10_428,
            "16adf314226327ee006d1a44db8cfef52773c06c829951d5653a9f6f310248a2",
        ),
    ),
}

OFFICIAL_MD5 = {
    "data_batch_1.bin": "5dd7e06a14cb22eb9f671a540d1b7c25",
    "data_batch_2.bin": "5ea93a67294ea407fff1d09f752e9692",
    "data_batch_3.bin": "942cd6a4bcdd0dd3c604fbe906cb4421",
    "data_batch_4.bin": "ae636b3ba5c66a11e91e8cb52e771fcb",
    "data_batch_5.bin": "53f37980c15c3d472c316c40844f3f0d",
    "test_batch.bin": "803d5f7f4d78ea53de84dbe85f74fb6d",
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
    "cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a",
    f"{NORB_TRAIN}-dat.mat": "8138a0902307b32dfa0025a36dfa45ec",
    f"{NORB_TRAIN}-cat.mat": "fd5120d3f770ad57ebe620eb61a0b633",
    f"{NORB_TRAIN}-info.mat": "19faee774120001fc7e17980d6960451",
    f"{NORB_TEST}-dat.mat": "e9920b7f7b2869a8f1a12e945b2c166c",
    f"{NORB_TEST}-cat.mat": "fd5120d3f770ad57ebe620eb61a0b633",
    f"{NORB_TEST}-info.mat": "7c5b871cc69dcadec1bf6a18141f5edc",
}
"""The published files in their other forms. These only label a run; no download is trusted on an MD5."""
