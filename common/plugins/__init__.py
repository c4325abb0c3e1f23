"""Users' own methods and backbones: loading their code, noticing an edit, and asking before a stored run runs it.

May import: common.config, common.errors, common.storage, common.text.
"""
