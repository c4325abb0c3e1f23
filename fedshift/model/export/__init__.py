"""A model that leaves its run: as a folder for others, a plain torch module, or an ONNX file.

May import: common, datasets, model.
"""
