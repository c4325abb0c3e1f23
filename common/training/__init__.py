"""What training needs besides a network: batches of images, devices, seeds and sums of features.

May import: common.config, common.errors, common.protocol.
"""
