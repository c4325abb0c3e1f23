"""Data that would spoil the figures stops a run, until a setting decides."""

import pytest

from fedshift.common.errors import UserError
from fedshift.datasets.partition.simulated_data import SimulatedData, deal
from tests.support.helpers import configure, short_settings
from tests.support.inputs import CLASSES, corpus, put, tree


def classes_by_site(root, north, south):
    held = {"north": north, "south": south}
    return put(root, *(f"{site}/{label}/{n}.png" for site in held for label in held[site] for n in range(6)))


@pytest.mark.parametrize("folder", ["north/masks", "north/benign_GT", "segmentations/benign"])
def test_a_class_or_a_domain_of_masks(tmp_path, folder):
    data = put(tree(tmp_path, "{site}/{label}/{n}.png"), *(f"{folder}/{n}.png" for n in range(6)))
    with pytest.raises(UserError, match="may hold masks"):
        corpus(data)
    assert sum(len(domain.labels) for domain in corpus(data, allow="masks").domains.values()) == 30


def test_classes_of_face_masks_are_samples(tmp_path):
    names = ("with_mask", "without_mask")
    assert corpus(classes_by_site(tmp_path, names, names)).classes == names


@pytest.mark.parametrize("pair", [("tumor", "tumour"), ("mug", "mugs"), ("bening", "benign")])
def test_look_alike_classes_that_never_meet(tmp_path, pair):
    data = classes_by_site(tmp_path, ("normal", pair[0]), ("normal", pair[1]))
    with pytest.raises(UserError, match="would be two classes"):
        corpus(data)
    assert set(corpus(data, allow="odd-labels").classes) == {"normal", *pair}


@pytest.mark.parametrize("pair", [("horse", "house"), ("gleason grade 3", "gleason grade 4")])
def test_names_that_are_meant_to_differ_pass(tmp_path, pair):
    data = classes_by_site(tmp_path, ("normal", pair[0]), ("normal", pair[1]))
    assert set(corpus(data).classes) == {"normal", *pair}


def test_a_misspelt_choice_of_classes(tmp_path):
    data = classes_by_site(tmp_path, (*CLASSES, "normal"), (*CLASSES, "normal"))
    with pytest.raises(UserError, match="No image has the class 'malignent', but some have 'malignant'"):
        corpus(data, classes="benign,malignent,normal")


def test_a_split_in_merged_cells(tmp_path):
    put(tmp_path, *(f"{n}.png" for n in range(12)))
    rows = [f"{n}.png,{CLASSES[n % 2]},{({0: 'train', 8: 'test'}).get(n, '')}" for n in range(12)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,split", *rows]))
    with pytest.raises(UserError, match="line 3: the split is empty"):
        corpus(tmp_path / "list.csv")
    (domain,) = corpus(tmp_path / "list.csv", allow="missing-splits").domains.values()
    assert domain.test.sum() == 1


def test_a_few_patients_at_two_sites(tmp_path):
    names = {"north": range(8), "south": range(7, 15)}
    data = put(tmp_path, *(f"{site}/{CLASSES[n % 2]}/patient-{n}/a.png" for site in names for n in names[site]))

    def patients_on_both_sides(**more):
        settings = configure(**short_settings("fedavg", {"data": str(data), **more})).settings
        corpus = SimulatedData(settings).corpus
        sites = deal(corpus, settings).population
        trained, scored = (
            {group for site in names for group in corpus.domains[site].groups[getattr(sites[site], use)[0][site]]}
            for use in ("train", "scored")
        )
        return len(trained & scored)

    assert sum(patients_on_both_sides(folds=4, fold=fold) for fold in (1, 2, 3, 4)) == 0
    assert sum(patients_on_both_sides(folds=4, fold=fold, allow="parted-groups") for fold in (1, 2, 3, 4)) > 0
