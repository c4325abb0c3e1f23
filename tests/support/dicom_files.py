"""Small DICOM files."""

from pydicom import Dataset, uid


def save_scan(path, pixels, **tags):
    scan = Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    scan.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize, generate_instance_uid=False)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
