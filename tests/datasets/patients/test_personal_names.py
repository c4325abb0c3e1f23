import pytest

from fedshift.common.errors import UserError
from fedshift.datasets.patients.personal_names import refuse_personal_names


@pytest.mark.parametrize(
    "name",
    [
        *("MRN4400100", "patient_7", "12345", "1970-03-02", "3.2.70"),
        *("Smith", "john_smith", "MariaGarcia", "J.S.", "Okonkwo", "Müller", "Иванов", "王伟"),
    ],
)
def test_a_name_that_could_be_a_persons_stops_until_it_is_confirmed(name):
    for labels in ({name: ["benign"]}, {"ward": ["benign", name]}):
        with pytest.raises(UserError, match="could be a person's"):
            refuse_personal_names("clinic", labels, ())
        refuse_personal_names("clinic", labels, [name])


def test_a_number_may_be_a_class_but_not_a_domain():
    refuse_personal_names("clinic", {"scanner-1": ["0", "17", "A"]}, ())
    with pytest.raises(UserError, match="'17' could be"):
        refuse_personal_names("clinic", {"17": ["benign"]}, ())


def test_the_usual_names_and_the_sites_own_pass():
    classes = ["benign", "Malignant", "normal", "no_tumour", "PNEUMONIA", "akiec", "neutrophil", "back_pack", "house"]
    domains = ["Rosendahl", "north", "art_painting", "dslr", "mnist_m"]
    refuse_personal_names("rosendahl", dict.fromkeys(domains, classes), ())
