"""From a file to pixels: decoding, DICOM, frames and the cache. A new image format goes in decode.py, and its ending
in reading/file_types.py.

May import: common, datasets.reading.
"""
