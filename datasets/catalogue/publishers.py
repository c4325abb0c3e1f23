"""Where each dataset of the catalogue is published, and on what terms."""

from dataclasses import dataclass, field
from fnmatch import fnmatch

from fedshift.common.errors import RunError
from fedshift.datasets.catalogue.download import HubFile, Remote


@dataclass(frozen=True)
class Repository:
    """Parquet files on the Hugging Face hub, which states their sizes and checksums."""

    name: str
    folder: str = "data"
    pattern: str = "*.parquet"

    def files(self) -> list[HubFile]:
        from huggingface_hub import HfApi

        hub = HfApi()
        try:
            info = hub.dataset_info(self.name, files_metadata=True)
        except Exception as error:  # The hub's client has changed its HTTP library, and with it its errors.
            raise RunError(f"Cannot list {self.name} on {hub.endpoint}: {error}") from error
        files = [
            HubFile(
                repository=self.name,
                revision=info.sha,
                path=file.rfilename,
                name=f"{self.folder}/{file.rfilename.rpartition('/')[2]}",
                checksum=f"sha256:{file.lfs.sha256}" if file.lfs else None,
            )
            for file in info.siblings or []
            if fnmatch(file.rfilename, self.pattern)
        ]
        if not files:
            raise RunError(f"{self.name} on {hub.endpoint} no longer has files like {self.pattern}.")
        return files


@dataclass(frozen=True)
class Publication:
    credit: str
    terms: str
    repositories: list[Repository] = field(default_factory=list)
    remotes: list[Remote] = field(default_factory=list)
    by_hand: str = ""  # what has no stable source, and how to get it into {folder}

    def files(self) -> list[Remote | HubFile]:
        on_the_hub = [file for repository in self.repositories for file in repository.files()]
        return [*self.remotes, *on_the_hub]


_BU = "http://csr.bu.edu/ftp/visda/2019/multi-source"
_DOMAINNET_ZIPS = {
    "groundtruth/clipart": "cd0d8f2d77a4e181449b78ed62bccf1e",
    "infograph": "720380b86f9e6ab4805bb38b6bd135f8",
    "groundtruth/painting": "1ae32cdb4f98fe7ab5eb0a351768abfd",
    "quickdraw": "bdc1b6f09f277da1a263389efe0c7a66",
    "real": "dcc47055e8935767784b7162e7c7cca6",
    "sketch": "658d8009644040ff7ce30bb2e820850f",
}
_DOMAINNET = Publication(
    "Peng, Bai, Xia, Huang, Saenko and Wang, ICCV 2019",
    "Non-commercial research and education only. See http://ai.bu.edu/M3SDA/",
    remotes=[
        remote
        for place, md5 in _DOMAINNET_ZIPS.items()
        for domain in [place.rpartition("/")[2]]
        for remote in (
            Remote(f"{_BU}/{place}.zip", f"{domain}.zip", f"md5:{md5}"),
            *(Remote(f"{_BU}/domainnet/txt/{domain}_{part}.txt", f"{domain}_{part}.txt") for part in ("train", "test")),
        )
    ],
)

PUBLICATIONS = {
    "digits-five": Publication(
        "MNIST: LeCun, Cortes and Burges. MNIST-M, SYN: Ganin and Lempitsky. USPS: Hull. SVHN: Netzer et al.",
        "MNIST: CC BY-SA 3.0. SVHN: non-commercial use only. SYN: CC BY 4.0. MNIST-M and USPS state no licence.",
        [
            Repository("ylecun/mnist", "mnist"),
            Repository("Mike0307/MNIST-M", "mnist_m"),
            Repository("flwrlabs/usps", "usps"),
            Repository("ufldl-stanford/svhn", "svhn", "cropped_digits/t*.parquet"),
        ],
        by_hand="SYN has no stable source. Get synth_train_32x32.mat and synth_test_32x32.mat from synth/ in "
        "https://github.com/domainadaptation/datasets (it uses Git LFS), and put them into {folder}.\n"
        "For the papers' own sizes, use Peng et al.'s archive as --data instead: "
        "https://drive.google.com/open?id=1A4RJOFj4BJkmliiEL7g9WzNIDUHLxfmm",
    ),
    "office-caltech10": Publication(
        "Gong, Shi, Sha and Grauman, CVPR 2012",
        "No licence is stated; the set is customarily used for research.",
        by_hand="The publisher's link is reported broken. A copy has the folders amazon, Caltech, dslr and webcam:\n"
        "  git clone https://github.com/ChristophRaab/Office_Caltech_DA_Dataset {folder}\n"
        "Give the folder that holds those four as --data.",
    ),
    "pacs": Publication(
        "Li, Yang, Song and Hospedales, ICCV 2017",
        "No licence is stated; the set is customarily used for research. It shows real people's faces.",
        [Repository("flwrlabs/pacs")],
    ),
    "office-home": Publication(
        "Venkateswara, Eusebio, Chakraborty and Panchanathan, CVPR 2017",
        "Non-commercial research and education only. See https://www.hemanthdv.org/officeHomeDataset.html",
        [Repository("flwrlabs/office-home")],
    ),
    "domainnet": _DOMAINNET,
    "feddomainnet": _DOMAINNET,
    "ham10000": Publication(
        "Tschandl, Rosendahl and Kittler, Scientific Data 5:180161, 2018; ViDIR Group, Medical University of Vienna",
        "CC BY-NC 4.0.",
        by_hand="Get the images and HAM10000_metadata.csv from https://doi.org/10.7910/DVN/DBW86T into {folder}.\n"
        "Its columns `dataset`, `dx` and `lesion_id` give each image's domain, label and group. Save them as a "
        "manifest, with each image's `path`, and give that as --data.",
    ),
    "fed-isic2019": Publication(
        "Ogier du Terrail et al., FLamby, NeurIPS 2022. The images: Tschandl et al. 2018 (HAM10000), Combalia et al. "
        "2019 (BCN20000) and Codella et al. 2018 (MSK)",
        "CC BY-NC 4.0. Its split has some lesions on both sides, which flatters the scores.",
        [Repository("flwrlabs/fed-isic2019")],
    ),
    "breast-ultrasound": Publication(
        "busi: Al-Dhabyani et al., Data in Brief 28:104863, 2020. breast_usg: Pawłowska et al., Scientific Data, 2024. "
        "bus_uclm: Vallez et al., Scientific Data 12:242, 2025",
        "Each is commonly given as CC BY 4.0; check with its publisher. breast_usg is also under TCIA's usage policy.",
        by_hand="Get each set from its publisher, and put its images, without masks, into {folder}/<domain>/<class>:\n"
        "  busi: https://doi.org/10.1016/j.dib.2019.104863\n"
        "  breast_usg: https://doi.org/10.7937/9WKK-Q141\n"
        "  bus_uclm: https://doi.org/10.17632/7fvgj4jsp7\n"
        "Then list them in a manifest, with each image's patient as its `group`, and give that as --data.",
    ),
}
