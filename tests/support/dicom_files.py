"""Small DICOM files."""

from pathlib import Path

import pydicom
from pydicom import Dataset, uid

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def save_scan(path, pixels, **tags):
    scan = Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    scan.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize, generate_instance_uid=False)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
